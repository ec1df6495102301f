"""`finetune run`, with its real node agents and ranks."""

import json
import os
import pty
import shutil
import signal
from contextlib import suppress

import pytest

from tests.support import sabotage
from tests.support.cluster_job import curve
from tests.support.command import Command, is_alive
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

# The job is long enough to be still under way when a signal gets to it.
TRAINING = {"maxSteps": 150, "batchSize": 5, "learningRate": 1e-3}


@pytest.fixture
def command(tmp_path, tiny_model, chat_file):
    command = Command(tmp_path, tiny_model(), chat_file, training=TRAINING, lora={"dropout": 0.1})
    yield command
    command.kill()


def counters(status):
    return {name: status[name] for name in ("attempt", "preemptions", "failures")}


def test_stopped_then_losing_a_rank_and_a_node_agent_it_equals_the_undisturbed_run(command, make_trial):
    arguments = ("--set", "workers.nodes=2", "--set", "checkpoint.everySteps=7")
    command.start(*arguments).wait_for_step(3)
    command.process.terminate()
    assert command.wait() == 128 + signal.SIGTERM
    saved = command.status["checkpoint"]["step"]
    assert (command.status["phase"], saved) == ("Suspended", len(command.metrics))

    command.start(*arguments).wait_for_step(saved + 10)
    command.processes("rank-1")[0].kill()
    command.wait_for_step(saved + 40)
    command.processes("agent")[0].terminate()
    assert command.wait() == 0, command.stderr
    assert counters(command.status) == {"attempt": 3, "preemptions": 1, "failures": 1}
    assert "Rank 1 was killed by SIGKILL" in command.stderr
    assert "Traceback" not in command.stderr
    assert "step 150/150  loss" in command.stderr

    undisturbed = make_trial(training=TRAINING, lora={"dropout": 0.1})
    undisturbed.finish(2)
    assert curve(command.metrics) == undisturbed.curve


@pytest.mark.matrix
def test_killed_outright_it_leaves_no_process_and_the_same_command_resumes(command):
    all_cores = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    command.start("--set", "checkpoint.everySteps=5", env=all_cores).wait_for_step(12)
    processes = command.processes()
    assert {"agent", "rank-factory", "rank-0"} <= {process.name() for process in processes}
    # Forking is only safe from a single thread.
    assert command.processes("rank-factory")[0].num_threads() == 1
    command.kill()
    wait_for(lambda: not any(map(is_alive, processes)), "the workers to die")
    before = curve(command.metrics)

    assert command.start("--set", "checkpoint.everySteps=5", env=all_cores).wait() == 0, command.stderr
    assert command.status["resumedFromStep"] + command.status["lostSteps"] == len(before)
    assert [line["step"] for line in command.metrics] == list(range(1, 151))
    assert curve(command.metrics)[: len(before)] == before


@pytest.mark.matrix
def test_of_two_commands_on_one_folder_the_later_goes_on(command, tmp_path, tiny_model, chat_file, make_trial):
    (tmp_path / "hooks").mkdir()
    shutil.copy(sabotage.__file__, tmp_path / "hooks/sitecustomize.py")
    (tmp_path / "pace.json").write_text(json.dumps([{"on": r"training step \d+", "do": 1}]))
    path = os.pathsep.join([str(tmp_path / "hooks"), *filter(None, [os.environ.get("PYTHONPATH")])])
    slowly = os.environ | {"PYTHONPATH": path, "SABOTAGE": str(tmp_path / "pace.json")}
    command.start("--set", "checkpoint.everySteps=1", env=slowly).wait_for_step(2)

    later = Command(tmp_path / "later", tiny_model(), chat_file, training=TRAINING, lora={"dropout": 0.1})
    assert later.start("--storage", tmp_path / "runs").wait() == 0, later.stderr
    assert (command.wait(), command.status["reason"]) == (1, "Superseded")
    assert counters(later.status) == counters(command.status) == {"attempt": 1, "preemptions": 0, "failures": 0}
    undisturbed = make_trial(training=TRAINING, lora={"dropout": 0.1})
    undisturbed.finish()
    assert curve(command.metrics) == undisturbed.curve


@pytest.mark.matrix
def test_a_run_in_a_bucket_is_under_its_namespace_and_divergence_leaves_valid_json(command, bucket, tmp_path):
    job = json.loads((tmp_path / "job.yaml").read_text())
    (tmp_path / "job.yaml").write_text(json.dumps({**job, "metadata": {"name": "job", "namespace": "team"}}))
    settings = (f"storage.uri={bucket.uri}", "training.learningRate=1e30", "checkpoint.everySteps=1")
    command.start(*(f"--set={setting}" for setting in settings), env=os.environ | bucket.environment)
    assert (command.wait(), command.status["reason"], command.status["failures"]) == (1, "Diverged", 0)
    assert not (tmp_path / "runs").exists()
    bucket.fetch("team/job", command.run_folder)
    saved = command.status["checkpoint"]
    assert (saved["step"], saved["uri"].startswith(f"{bucket.uri}/team/job/")) == (len(command.metrics), True)


@pytest.mark.matrix
def test_a_terminal_gets_a_progress_bar(command):
    screen, terminal = pty.openpty()
    command.start("--set", "training.maxSteps=3", stderr=terminal, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"})
    os.close(terminal)
    shown = b""
    # Reading fails once the command has closed the terminal.
    with suppress(OSError):
        while True:
            shown += os.read(screen, 4096)
    os.close(screen)
    assert command.wait() == 0
    assert all(part in shown.decode() for part in ("━", "3/3", "loss", "tokens/s", "left"))
    assert b"step 3/3" not in shown


def test_a_bad_row_gives_one_message_and_a_failed_status(command):
    (command.folder / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": "a"}\n')
    assert command.start("--set", "data.train.0.path=bad.jsonl", "--set", "workers.processesPerNode=2").wait() == 1
    assert (command.status["phase"], command.status["reason"]) == ("Failed", "InvalidData")
    problems = [line for line in command.stderr.splitlines() if "bad.jsonl" in line or "Traceback" in line]
    assert problems == [f"InvalidData: {command.status['message']}"]
    assert command.status["message"].startswith("bad.jsonl, line 2: ")


def test_a_missing_file_is_reported_before_torch_is_imported_and_before_any_job_of_a_sweep_starts(command, chat_file):
    sweep = ("--sweep", f"data.train.0.path={chat_file},missing.jsonl")
    assert command.start(*sweep, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}).wait() == 1

    assert [(each["name"], each["phase"], each["reason"]) for each in command.status] == [
        ("job-2", "Failed", "InvalidData")
    ]
    imported = {line.rpartition("|")[2].strip() for line in command.stderr.splitlines()}
    assert ("finetune_api" in imported, imported & {"torch", "aiohttp", "kubernetes"}) == (True, set())
    assert not (command.folder / "runs").exists()


@pytest.mark.matrix
def test_a_sweep_runs_each_combination_under_its_own_name_even_after_one_has_failed(command):
    settings = ("--name", "try", "--set", "training.maxSteps=3", "--sweep", "training.learningRate=1e30,1e-3")
    assert command.start(*settings).wait() == 1

    assert [(each["name"], each["reason"]) for each in command.status] == [("try-1", "Diverged"), ("try-2", "Finished")]
    assert (command.folder / "runs/try-2/model").is_dir()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--set", "workers.node=2"), "spec.workers.node: unknown field; did you mean nodes?"),
        (("--storage", "job.yaml"), "is not a folder that you may write to"),
        (("--set", "suspend=true"), "nothing to run"),
    ],
)
def test_bad_arguments_exit_with_2_and_make_nothing(command, arguments, words):
    assert command.start(*arguments).wait() == 2
    assert words in command.stderr
    assert not (command.folder / "runs").exists()
