"""A job's definition from a file or from Python, with fields set, removed and swept."""

import json
from pathlib import Path

import numpy as np
import pytest

from finetune_api.job import FineTuneJob
from finetune_client import JobFileError
from finetune_client.changes import changes_from
from finetune_client.cli.job_file import parse_overrides, parse_sweeps
from finetune_client.definition import JobDefinition
from tests.support.jobs import manifest

JOB = manifest(lora={"rank": 4}, data={"train": [{"path": "a"}, {"path": "b", "repeat": 2}]})


def edited(*overrides):
    return JobDefinition.of(JOB).edited(parse_overrides(overrides)).spec


@pytest.mark.parametrize("override", ["lora=null", "lora=~", "lora-"])
def test_set_removes_a_field(override):
    assert "lora" not in edited(override)
    assert JOB["spec"]["lora"] == {"rank": 4}


def test_set_removes_items_and_their_fields_and_makes_no_block_for_an_absent_one():
    assert edited("data.train.0=null", "data.train.0.repeat-")["data"]["train"] == [{"path": "b"}]
    assert edited("grpo.beta=null", "training.maxSteps=null") == edited()


def test_a_null_in_a_pod_template_stays_since_it_removes_a_field_of_the_pod():
    path = "workers.podTemplate.spec.securityContext"
    assert edited(f"{path}=null")["workers"]["podTemplate"] == {"spec": {"securityContext": None}}
    assert edited(f"{path}=null", f"{path}-")["workers"]["podTemplate"] == {"spec": {}}


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("lroa=null", "unknown field; did you mean lora?"),
        ("training.maxStep-", "unknown field; did you mean maxSteps?"),
        ("data.train.2=null", "expected an index from 0 to 1"),
        ("model=null", "spec.model: required field is missing"),
        ("lora=", "spec.lora: has no value"),
    ],
)
def test_a_removal_that_is_probably_a_mistake_is_refused(override, words):
    with pytest.raises(JobFileError, match=words.replace("?", r"\?")):
        edited(override)


def test_a_file_a_dict_and_a_model_give_the_same_job_with_its_labels(tmp_path):
    job = JOB | {"metadata": {"name": "job", "labels": {"team": "a"}}}
    (tmp_path / "job.yaml").write_text(json.dumps(job))

    for source in (tmp_path / "job.yaml", str(tmp_path / "job.yaml"), job, FineTuneJob.model_validate(job)):
        definition = JobDefinition.of(source)
        assert (definition.metadata, definition.spec) == (job["metadata"], job["spec"])


def test_values_from_python_may_be_paths_tuples_numpy_numbers_and_none():
    values = {"model.path": Path("m"), "lora.targets": ("q",), "lora.rank": np.int64(2), "storage": None}
    spec = JobDefinition.of(JOB).edited(changes_from(values)).spec

    assert (spec["model"], spec["lora"], "storage" in spec) == ({"path": "m"}, {"rank": 2, "targets": ["q"]}, False)
    with pytest.raises(JobFileError, match="cannot be written as JSON"):
        changes_from({"lora.rank": object()})


def test_a_sweep_names_each_combination_and_keeps_a_list_whole():
    axes = parse_sweeps(["training.learningRate=1e-4,3e-4", "lora.targets=[q,v],null"])
    swept = JobDefinition.of(JOB).edited(name="try").sweep(axes)

    assert [(each.name, each.job.spec.learning_rate, each.job.spec.lora.targets) for each in swept] == [
        ("try-1", 1e-4, ["q", "v"]),
        ("try-2", 1e-4, ["all-linear"]),
        ("try-3", 3e-4, ["q", "v"]),
        ("try-4", 3e-4, ["all-linear"]),
    ]


@pytest.mark.parametrize(
    ("sweeps", "words"),
    [
        (["lora.rank=2,0"], "with lora.rank=0 is not a valid job"),
        (["lora.rank"], "expected a list of values"),
        (["lora.rank=1", "lora.rank=2"], "is given twice"),
        ([f"{path}={'1,' * 11}" for path in ("lora.rank", "lora.alpha", "training.seed")], "1,331 combinations"),
    ],
)
def test_a_sweep_is_refused_as_a_whole(sweeps, words):
    with pytest.raises(JobFileError, match=words):
        JobDefinition.of(JOB).sweep(parse_sweeps(sweeps))
