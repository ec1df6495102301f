"""Jobs that `Client.local` runs in processes of their own."""

import asyncio
import json
import shutil
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from finetune_client import Client, FinetuneError, InvalidArgument, InvalidInput, JobFailed, JobNotFound
from finetune_client.cli.main import app
from finetune_client.cluster.submission import Submission
from finetune_client.definition import JobDefinition
from finetune_client.foreground import recorded
from finetune_client.transfer.uploads import Content
from tests.support.command import is_alive
from tests.support.jobs import manifest
from tests.support.models import write_rows
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow

ENDLESS = {"training.maxSteps": 10**6, "training.schedule": "constant"}


@pytest.fixture(scope="module")
def job_file(tmp_path_factory, tiny_model, chat_file):
    folder = tmp_path_factory.mktemp("laptop")
    shutil.copy(chat_file, folder)
    spec = {"model": {"path": str(tiny_model())}, "data": {"evalFraction": 0.2}, "lora": {}, "storage": None}
    evaluation = {"everySteps": 2, "metrics": [{"name": "exactMatch"}], "maxNewTokens": 4}
    job = manifest(training={"maxSteps": 4, "batchSize": 2}, evaluation=evaluation, **spec)
    (folder / "job.yaml").write_text(json.dumps(job))
    return folder / "job.yaml"


@pytest.fixture
def client(tmp_path):
    yield (client := Client.local(tmp_path / "runs"))
    for job in client.list():
        job.delete()


@pytest.fixture(scope="module")
def finished_storage(job_file):
    """A process submits the job and exits. The job runs on by itself."""
    program = "from finetune_client import Client; Client.local('runs').submit('job.yaml')"
    subprocess.run([sys.executable, "-c", program], cwd=job_file.parent, check=True)
    Client.local(job_file.parent / "runs", quiet=True).get("job").wait(400)
    return job_file.parent / "runs"


@pytest.fixture
def finished(finished_storage, client, tmp_path):
    shutil.copytree(finished_storage, tmp_path / "runs")
    return client.get("job")


def finetune(*arguments, exit_code=0):
    result = CliRunner().invoke(app, list(map(str, arguments)))
    assert result.exit_code == exit_code, result.output
    return result


def test_waiting_in_a_running_event_loop_shows_events_and_before_and_after(finished, capsys):
    async def in_a_notebook():
        return finished.wait()

    assert asyncio.run(in_a_notebook()).phase == "Succeeded"
    shown = " ".join(capsys.readouterr().err.split())
    assert all(
        part in shown for part in ("AttemptStarted", "Before After step 4", "exactMatch 0.0000", "token accuracy")
    )
    assert [line["step"] for line in finished.metrics()] == [1, 2, 3, 4]
    assert "Attempt 1 begins" in finished.logs()
    assert list(finished.logs(follow=True)) == list(finished.logs())


def test_the_commands_show_the_same_job(finished, tmp_path):
    local = ("--local", tmp_path / "runs")

    assert finetune("list", *local).stdout.splitlines()[1].split()[:4] == ["job", "Succeeded", "Finished", "4/4"]
    assert json.loads(finetune("status", "job", "-o", "json", *local).stdout) == finished.status.to_dict()
    assert "token accuracy" in finetune("status", "job", *local).stdout
    assert finetune("logs", tmp_path / "runs/job", "-f").stdout == f"{finished.logs()}\n"
    assert json.loads(finetune("answers", "job", "--step", 0, "-o", "json", *local).stdout) == finished.answers(0)
    assert "Expected:" in finetune("answers", tmp_path / "runs/job", "--wrong").stdout
    assert "only: 0, 2, 4." in finetune("answers", "job", "--step", 3, *local, exit_code=2).stderr
    finetune("delete", "job", *local)
    assert "There is no job job" in finetune("status", "job", *local, exit_code=1).stderr
    assert (tmp_path / "runs/job/model/adapter_config.json").exists()


def test_a_download_is_the_model_without_what_links_lead_to(finished, tmp_path):
    model = tmp_path / "runs/job/model"
    expected = {path.name: path.read_bytes() for path in model.iterdir()}
    (tmp_path / "private").write_text("not the model's")
    (model / "file").symlink_to(tmp_path / "private")
    (model / "folder").symlink_to(tmp_path)
    (tmp_path / "empty").mkdir()

    for target in (tmp_path / "new/deep", tmp_path / "empty"):
        assert {path.name: path.read_bytes() for path in finished.download(target).iterdir()} == expected
    with pytest.raises(InvalidArgument, match="is not empty"):
        finished.download(tmp_path / "empty")


@pytest.mark.parametrize("damage", [lambda weights: weights[:-4] + b"oops", lambda weights: weights[:-4], None])
def test_a_damaged_model_is_named_and_leaves_no_folder(finished, tmp_path, damage):
    weights = tmp_path / "runs/job/model/adapter_model.safetensors"
    weights.write_bytes(damage(weights.read_bytes())) if damage else weights.unlink()

    with pytest.raises(FinetuneError, match="submit it again"):
        finished.download(tmp_path / "out/model")
    assert list((tmp_path / "out").iterdir()) == []


def test_what_a_trained_job_trains_is_fixed_and_going_on_needs_more_steps(finished, client, job_file, tmp_path):
    with pytest.raises(InvalidArgument, match=r"its spec\.training is fixed.*finetune continue"):
        client.submit(job_file, set={"training.maxSteps": 8})
    assert client.submit(job_file).manifest["metadata"]["uid"] == finished.manifest["metadata"]["uid"]
    shutil.copy(job_file, tmp_path)
    write_rows(tmp_path / "chats.jsonl", [{"prompt": "other", "completion": "rows"}] * 10)
    with pytest.raises(InvalidArgument, match=r"its spec\.data is fixed"):
        client.submit(tmp_path / "job.yaml")
    with pytest.raises(InvalidArgument, match=r"no steps left.*--set training\.maxSteps=8"):
        finished.continued()
    assert "no steps left" in finetune("continue", tmp_path / "runs/job", exit_code=2).stderr


def test_continuing_a_folder_from_elsewhere_writes_beside_it_and_keeps_its_evaluation(finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "more.jsonl", [{"prompt": "a", "completion": "b"}] * 10)
    changes = ("--set", "training.maxSteps=6", "--set", "data.train.1.path=more.jsonl")

    result = finetune("continue", "runs/job", *changes, "-o", "json")

    status = json.loads(result.stdout)
    assert (status["output"]["model"], status["data"]["rows"]) == (str(tmp_path / "runs/job-continued/model"), 26)
    assert "exactMatch" in status["evaluation"]["metrics"]
    assert "After step 6" in result.stderr


def test_of_a_local_parent_only_its_description_its_data_and_one_checkpoint_are_uploaded(finished, tmp_path):
    job = JobDefinition.of(manifest(continueFrom={"path": str(tmp_path / "runs/job")}))

    (upload,) = Submission.of(job, "team", Content.of).uploads

    folders = {name.rpartition("/")[0] for name in upload.contents}
    assert folders == {"job", "job/data", "job/checkpoints/step-00000004-1"}


def test_a_missing_file_is_reported_before_any_job_of_a_sweep_exists(client, job_file):
    with pytest.raises(InvalidInput, match=r"InvalidData: chat\.jsonl"):
        client.sweep(job_file, {"data.train.0.path": ["chats.jsonl", "chat.jsonl"]})
    assert client.list() == []


@pytest.mark.matrix
def test_a_job_is_suspended_resumed_recovered_from_a_killed_runner_and_deleted(client, job_file, tmp_path):
    job = client.submit(job_file, set=ENDLESS | {"evaluation": None})

    def processes():
        mine = (each for each in psutil.Process().children() if is_alive(each))
        runners = [each for each in mine if "finetune_client.local.runner" in each.cmdline()]
        return [process for runner in runners for process in (runner, *runner.children(recursive=True))]

    def train_on():
        steps = len(job.metrics())
        wait_for(lambda: len(job.metrics()) > steps + 2 and job.status.phase == "Running", "more steps", 300)

    train_on()
    status = Client.local(tmp_path / "runs").get("job").suspend()
    assert (status.phase, status.checkpoint.step) == ("Suspended", len(job.metrics()))
    assert (job.download(tmp_path / "merged", step=status.checkpoint.step, merge=True) / "config.json").exists()
    job.resume()
    train_on()

    processes()[0].kill()
    wait_for(lambda: job.status.reason == "RunnerLost", "the loss to show")
    with pytest.raises(TimeoutError):
        job.wait(timeout=1)
    train_on()
    running = processes()
    job.delete()

    wait_for(lambda: not any(map(is_alive, running)), "the workers to end")
    steps = [line["step"] for line in job.metrics()]
    assert steps == list(range(1, len(steps) + 1))
    with pytest.raises(JobNotFound):
        client.get("job")


@pytest.mark.matrix
def test_a_failed_job_raises_its_reason_and_is_started_again_by_resume(client, job_file, tmp_path):
    (tmp_path / "code").mkdir()
    (tmp_path / "code/scores.py").write_text("import no_such_module")
    metrics = [{"name": "mine", "entrypoint": "scores:one"}]
    job = client.submit(job_file, set={"code.path": tmp_path / "code", "evaluation.metrics": metrics})

    with pytest.raises(JobFailed) as failure:
        job.wait()
    assert (failure.value.reason, "no_such_module" in failure.value.message) == ("InvalidMetric", True)
    (tmp_path / "code/scores.py").write_text("def one(): return 1")
    job.resume()
    assert job.wait().evaluation.metrics == {"mine": 1}


@pytest.mark.parametrize("take_over", ["resume", pytest.param("submit", marks=pytest.mark.matrix)])
def test_waiting_recovers_a_job_from_a_terminal_only_once_it_runs_in_the_background(
    client, job_file, tmp_path, take_over
):
    def kill_runner():
        (runner,) = (each for each in psutil.Process().children() if is_alive(each) and folder in each.cmdline())
        runner.kill()
        wait_for(lambda: job.status.reason == "RunnerLost", "the loss to show")

    def reason_after_waiting():
        with pytest.raises(TimeoutError):
            job.wait(timeout=0.5)
        return job.status.reason

    folder = str(tmp_path / "runs/.jobs/job")
    # This leaves the record of a `finetune run` that has been killed.
    with recorded(JobDefinition.of(job_file), tmp_path / "runs", None):
        job = client.get("job")
    assert reason_after_waiting() == "RunnerLost"
    assert job.status.message.endswith("Run the job again, or resume it.")
    if take_over == "resume":
        job.resume()
    else:
        client.submit(job_file)
    kill_runner()
    assert reason_after_waiting() != "RunnerLost"
