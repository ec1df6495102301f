"""`finetune check` warns of an adapter that vLLM would refuse."""

import json
import re

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from tests.support.jobs import manifest
from tests.support.models import EXPERTS, save_adapter

MOE = {"family": "qwen3_moe", **EXPERTS}


def warnings_of(folder, rows, **spec):
    (folder / "job.yaml").write_text(json.dumps(manifest(data={"train": [{"path": str(rows)}]}, **spec)))
    result = CliRunner().invoke(app, ["check", str(folder / "job.yaml"), "-o", "json"], catch_exceptions=False)
    return [warning for warning in json.loads(result.stdout)["warnings"] if "vLLM" in warning]


@pytest.mark.parametrize(
    ("config", "spec", "expected"),
    [
        ({}, {"lora": {}}, []),
        ({}, {"lora": {"alsoTrain": ["norm"]}}, [r"lora\.alsoTrain.*output\.merge"]),
        ({}, {"lora": {"rank": 48}}, ["rank 48 .* --max-lora-rank 64,"]),
        ({}, {"lora": {"rank": 513}}, ["512 is its highest"]),
        ({}, {"lora": {"rank": 48, "alsoTrain": ["norm"]}, "output": {"merge": True}}, []),
        (MOE, {"lora": {}}, ["experts"]),
        (MOE, {"lora": {"targets": ["q_proj"]}}, []),
    ],
)
def test_each_reason_is_given_unless_the_job_merges(tiny_model, chat_file, tmp_path, config, spec, expected):
    warnings = warnings_of(tmp_path, chat_file, model={"path": str(tiny_model(**config))}, **spec)
    assert all(re.search(*pair) for pair in zip(expected, warnings, strict=True))


def test_a_continued_adapter_is_judged_by_its_own_settings(tiny_model, chat_file, tmp_path):
    adapter = save_adapter(tmp_path / "adapter", tiny_model(), modules_to_save=["norm"], rank_pattern={"v_proj": 20})
    whole, rank = warnings_of(tmp_path, chat_file, model={"path": str(tiny_model()), "adapter": {"path": str(adapter)}})
    assert "modules_to_save in model.adapter" in whole
    assert "--max-lora-rank 32" in rank
