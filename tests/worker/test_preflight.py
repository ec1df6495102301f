"""The look at a job's files that comes before torch is imported."""

import json
import os
import subprocess
import sys

import pytest

from finetune_api.job import FineTuneJob
from finetune_client.preflight import first_problem
from finetune_worker.commands.preflight import MAX_ROWS
from finetune_worker.common.errors import InvalidData
from tests.support.jobs import manifest
from tests.support.reading import ROW, Reading

TICKETS = "ticket,team\nIt is broken,support\n"
SKIP = {"invalidRows": "skip"}


def job_of(*sources, data=None, **spec):
    train = [{"path": source} if isinstance(source, str) else source for source in sources]
    return FineTuneJob.model_validate(
        manifest(**{"model": {"path": "."}, "data": {"train": train, **(data or {})}, **spec})
    )


@pytest.fixture
def read(tmp_path):
    (reading := Reading(tmp_path)).folder.mkdir()
    return reading


@pytest.mark.parametrize(
    ("name", "content", "source", "data", "method"),
    [
        ("other.jsonl", ROW, {"path": "gone.jsonl"}, {}, "sft"),
        ("other.jsonl", ROW, {"path": "*.csv"}, {}, "sft"),
        ("rows.csv", TICKETS, {}, {}, "sft"),
        ("rows.csv", TICKETS, {"columns": {"prompt": "tikcet", "completion": "team"}}, SKIP, "sft"),
        ("rows.csv", TICKETS, {"templates": {"prompt": "{{ tikcet }}", "completion": "{{ team }}"}}, {}, "sft"),
        ("rows.csv", TICKETS, {"templates": {"prompt": "{{ ticket"}}, {}, "sft"),
        ("rows.jsonl", ROW, {"columns": {"prompt": "question"}}, {}, "sft"),
        ("rows.jsonl", ROW, {"columns": {"prompt": "question"}}, SKIP, "sft"),
        ("rows.jsonl", f"{ROW}\n{{", {}, {}, "sft"),
        ("rows.jsonl", ROW, {}, {}, "dpo"),
        ("rows.jsonl", "\n", {}, {}, "sft"),
    ],
)
def test_the_message_is_the_workers(read, name, content, source, data, method):
    read.put(name, content)
    source = {"path": name, **source}
    with pytest.raises(InvalidData) as workers:
        read.prepare(source, method=method, **data)
    assert first_problem(job_of(source, data=data, method=method), read.folder) == workers.value.outcome()


def test_a_missing_model_or_code_is_named(read):
    read.put("rows.jsonl", ROW)
    problem = first_problem(job_of("rows.jsonl", model={"path": "gone"}), read.folder)
    assert (problem.reason, "model.path gone: there is no such folder" in problem.message) == ("InvalidModel", True)
    taught = job_of("rows.jsonl", method="distill", distill={"teacher": {"path": "gone"}})
    assert "distill.teacher.path gone: there is no such folder" in first_problem(taught, read.folder).message
    assert first_problem(job_of("rows.jsonl", code={"path": "gone"}), read.folder).reason == "InvalidCode"


def test_rows_that_are_skipped_refuse_nothing_while_any_other_may_be_good(read):
    read.put("bad.jsonl", "{}\n")
    read.put("good.jsonl", ROW)
    read.put("late.jsonl", "{}\n" * MAX_ROWS + ROW)
    for sources in (["bad.jsonl", "good.jsonl"], ["late.jsonl"], ["bad.jsonl", "s3://bucket/rows.jsonl"], ["*.jsonl"]):
        assert first_problem(job_of(*sources, data=SKIP), read.folder) is None


def test_only_the_start_of_a_file_is_read(read):
    read.put("rows.jsonl", f"{ROW}\n" * MAX_ROWS + "{")
    assert first_problem(job_of("rows.jsonl"), read.folder) is None


def test_a_pipe_keeps_its_rows_for_the_job(read):
    os.mkfifo(read.folder / "rows.jsonl")
    assert first_problem(job_of("rows.jsonl"), read.folder) is None


def test_a_run_that_may_have_its_tokens_is_not_refused(read, tmp_path):
    assert first_problem(job_of("gone.jsonl", continueFrom={"job": "first"}), read.folder) is None
    assert first_problem(job_of("gone.jsonl"), read.folder, tmp_path).reason == "InvalidData"
    (tmp_path / "run.json").write_text("{}")
    assert first_problem(job_of("gone.jsonl"), read.folder, tmp_path) is None


def test_a_continued_jobs_data_is_looked_at_if_it_is_not_its_parents(read, tmp_path):
    read.put("old.csv", TICKETS)
    read.put("new.csv", TICKETS)
    known = {"runId": "a", "modelSource": ".", "modelFingerprint": "", "dataFingerprints": [], "dataKey": ""}
    read.put("first/run.json", json.dumps({**known, "formatVersion": 1, "spec": job_of("old.csv").spec.to_dict()}))
    for parent in ({"job": "first"}, {"path": "first"}):
        old, new = (
            first_problem(job_of(name, continueFrom=parent), read.folder, read.folder / "second")
            for name in ("old.csv", "new.csv")
        )
        assert (old, new.message.startswith("new.csv, line 1: no header")) == (None, True)


def test_what_is_not_here_may_be_on_the_cluster(read):
    read.put("rows.csv", TICKETS)
    job = job_of("gone.jsonl", "parts/*.csv", "hf://datasets/org/rows", model={"path": "gone"})
    assert first_problem(job, read.folder, may_be_elsewhere=True) is None
    assert "no header" in first_problem(job_of("gone.jsonl", "*.csv"), read.folder, may_be_elsewhere=True).message


@pytest.mark.slow
def test_a_wrong_column_is_found_without_the_workers_extra(read):
    read.put("rows.csv", TICKETS)
    read.put("rows.parquet", b"PAR1\x15")
    sources = [{"path": "rows.csv", "columns": {"prompt": "tikcet", "completion": "team"}}, "rows.parquet"]
    program = (
        "import pathlib, sys\n"
        "sys.modules |= dict.fromkeys(['torch', 'transformers', 'pyarrow', 'huggingface_hub', 'python_calamine'])\n"
        "from finetune_client.preflight import FineTuneJob, first_problem\n"
        "for job in sys.argv[1:]: print(first_problem(FineTuneJob.model_validate_json(job), pathlib.Path()))"
    )
    jobs = [json.dumps(job_of(source).to_dict()) for source in sources]
    printed = subprocess.check_output([sys.executable, "-c", program, *jobs], cwd=read.folder, text=True)
    table, parquet = printed.splitlines()
    assert ("no column 'tikcet'" in table, parquet) == (True, "None")
