"""A job trains and merges onto the base that its folder's index describes, and onto no base that replaces it."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from finetune_client.cli.main import app
from finetune_worker.common.errors import InvalidModel, RunMismatch
from finetune_worker.run.identity import PinnedCommits
from tests.support.exports import MovedWeights, contents, exported, model_spec_of
from tests.support.models import CHAT_TEMPLATE
from tests.support.reference import logits

INDEX = "model.safetensors.index.json"


def save_shards(folder, tensors, count, name="model-{:05}-of-{:05}.safetensors"):
    weight_map = {key: name.format(place % count + 1, count) for place, key in enumerate(tensors)}
    for file in set(weight_map.values()):
        save_file({key: tensors[key] for key in tensors if weight_map[key] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


@pytest.fixture
def base(tiny_model, tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "base")


@pytest.fixture
def current(base, tiny_model):
    """Leaves three stale shards in the base, and returns the tensors that it had."""
    save_shards(base, load_file(tiny_model(seed=1) / "model.safetensors"), 3)
    (base / "model.safetensors").unlink()
    return load_file(tiny_model() / "model.safetensors")


def initial_weights(model_spec):
    return MovedWeights(model_spec, distance=0).weights


@pytest.mark.parametrize("name", ["model-{:05}-of-{:05}.safetensors", "part[{}].safetensors"])
def test_the_index_says_which_shards_count(base, current, name):
    save_shards(base, current, 2, name)
    model_spec = model_spec_of(base)
    torch.testing.assert_close(initial_weights(model_spec), current, atol=0, rtol=0)

    fingerprint = model_spec.files.fingerprint()
    (base / "model-00001-of-00003.safetensors").unlink()
    assert model_spec.files.fingerprint() == fingerprint


def test_a_run_of_the_first_release_goes_on_with_the_shards_that_it_trained_on(base, current):
    save_shards(base, current, 2)
    weights = initial_weights(model_spec_of(base, pins=PinnedCommits(as_first_release=True)))
    last_shard = load_file(base / "model-00003-of-00003.safetensors")
    assert all(weights[key].equal(tensor) for key, tensor in last_shard.items())


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda base: (base / INDEX).unlink(), "in both .* Remove the stale files"),
        (lambda base: (base / "model-00002-of-00002.safetensors").unlink(), "lacks model-00002-of-00002"),
        (lambda base: (base / INDEX).write_text("{"), "index.json is damaged"),
        (lambda base: (base / INDEX).write_text('{"weight_map": {"a": "../b"}}'), "files of the same folder"),
    ],
)
def test_shards_that_do_not_make_one_model_are_refused(base, current, spoil, message):
    save_shards(base, current, 2)
    spoil(base)
    with pytest.raises(InvalidModel, match=message):
        model_spec_of(base)


@pytest.mark.parametrize("change", ["replaced", "removed", "replaced meanwhile"])
def test_a_base_that_has_changed_gives_no_model(base, tiny_model, tmp_path, change):
    pins = PinnedCommits(fingerprint=model_spec_of(base).files.fingerprint())
    model_spec = model_spec_of(base, pins=pins, lora={})

    def replace():
        shutil.copy(tiny_model(seed=1) / "model.safetensors", base)

    {"replaced": replace, "removed": lambda: shutil.rmtree(base)}.get(change, lambda: None)()
    with pytest.raises(RunMismatch, match="has been replaced or removed"):
        exported(model_spec, tmp_path / "out", merge=True, before_commit=replace)
    assert not (tmp_path / "out/config.json").exists()


def test_a_job_whose_base_is_replaced_in_mid_run_fails_and_finishes_once_it_is_back(make_trial, base, tiny_model):
    (template := base.parent / "own.jinja").write_text(f"{CHAT_TEMPLATE}{{# own #}}")
    trial = make_trial(
        base,
        model={"chatTemplateFrom": {"path": str(template)}},
        lora={},
        training={"maxSteps": 30, "batchSize": 1},
        output={"merge": True, "dtype": "bf16"},
    )
    ended = trial.attempt(1, 1, lambda _: shutil.copy(tiny_model(seed=1) / "model.safetensors", base))
    assert (ended.outcome.reason, "has been replaced" in ended.outcome.message) == ("RunMismatch", True)
    assert not contents(trial.folder / "merged")

    shutil.copy(tiny_model() / "model.safetensors", base)
    template.write_text(CHAT_TEMPLATE)
    assert "model.chatTemplateFrom is not the one" in trial.attempt().outcome.message
    template.unlink()
    trial.finish(assignment={"run_id": ended.report.run_id})
    assert AutoTokenizer.from_pretrained(trial.folder / "merged").chat_template.endswith("{# own #}")
    assert AutoModelForCausalLM.from_pretrained(trial.folder / "merged").dtype == torch.bfloat16

    arguments = ["export", str(trial.folder), "--merge", "--dtype", "bf16", "--to", str(base.parent / "again")]
    assert CliRunner().invoke(app, arguments).exit_code == 0
    assert contents(base.parent / "again") == contents(trial.folder / "merged")
    report = trial.finish(assignment={"run_id": ended.report.run_id}, output={"dtype": "fp32"}).report
    assert [notice.reason for notice in report.notices] == ["DtypeIgnored"]


def test_the_cards_snippet_loads_an_adapter_onto_a_base_that_has_moved(make_trial, base, tmp_path):
    trial = make_trial(base, lora={}, training={"maxSteps": 2, "learningRate": 0.02}, output={"merge": True})
    trial.finish()
    base.rename(tmp_path / "laptop")
    (tmp_path / "laptop/generation_config.json").write_text('{"eos_token_id": 5}')
    card = (trial.folder / "model/README.md").read_text()
    snippet = re.search(r"```python\n(.*?)```", card, re.DOTALL)[1]

    exec(snippet.replace(str(base), str(tmp_path / "laptop")), names := {"folder": trial.folder / "model"})

    merged = AutoModelForCausalLM.from_pretrained(trial.folder / "merged")
    torch.testing.assert_close(logits(names["model"]), logits(merged), atol=5e-5, rtol=0)
    assert names["model"].generation_config.eos_token_id == AutoTokenizer.from_pretrained(names["folder"]).eos_token_id
    assert "| Steps | 2 |" in card
