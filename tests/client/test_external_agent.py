"""Real jobs on this machine whose agent is a script, with either side really killed."""

import json
import signal
from collections import Counter

import pytest

from finetune_client import Client
from tests.client.test_local_jobs import finetune
from tests.support.command import Command
from tests.support.external_agent import GRPO, AgentScript, checked_episodes
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def script(tmp_path):
    return AgentScript(tmp_path)


@pytest.fixture
def command(tmp_path, tiny_model, script):
    spec = {"method": "grpo", "grpo": GRPO, "lora": {}, "training": {"maxSteps": 3, "batchSize": 2}}
    yield (command := Command(tmp_path, tiny_model(), "tasks.jsonl", **spec))
    command.kill()


def wait_for_reason(command, reason):
    client = Client.local(command.folder / "runs")

    def has_reason():
        assert command.process.poll() is None, command.stderr
        return any(job.status.reason == reason for job in client.list())

    wait_for(has_reason, reason, timeout=300)
    return client.get("job")


def stored(run):
    shown = (finetune("episodes", run, "--step", step, "-o", "json").stdout for step in (1, 2, 3))
    return [episode for text in shown for episode in checked_episodes(json.loads(text))]


def test_a_run_in_a_terminal_outlasts_its_script_and_the_next_script_outlasts_the_trainer(command, script):
    script.hold(1, 3)
    command.start()
    assert "Client.local(" in wait_for_reason(command, "WaitingForAgent").status.message
    with script.running("runs"):
        lost_with_script = script.wait_until_held(1)
    script.release(1)
    with script.running("runs") as process:
        lost_with_trainer = script.wait_until_held(3)
        command.processes("rank-0")[0].kill()
        script.release(3)
        assert process.wait(400) == 0
    assert command.wait() == 0, command.stderr

    episodes = stored(command.run_folder)
    assert len(set(episodes)) == 12
    assert Counter(script.episodes("began")) == Counter([*episodes, lost_with_script, lost_with_trainer])
    assert script.episodes("finished", taken=False) == [lost_with_trainer]
    assert [line["failedEpisodes"] for line in command.metrics] == [0, 0, 0]


@pytest.mark.matrix
def test_a_script_waits_through_ctrl_c_and_a_suspension(command, script):
    script.hold(2, 3)
    job = wait_for_reason(command.start(), "WaitingForAgent")
    assert (
        "already running"
        in finetune("run", command.folder / "job.yaml", "--storage", command.folder / "runs", exit_code=2).stderr
    )
    with script.running("runs") as process:
        first = script.wait_until_held(2)
        command.process.send_signal(signal.SIGINT)
        assert command.wait() == 128 + signal.SIGINT
        assert (job.status.phase, job.status.reason) == ("Suspended", "Suspended")
        script.release(2)
        command.start()
        second = script.wait_until_held(3)
        assert job.suspend().phase == "Suspended"
        script.release(3)
        command.wait()
        # From here on the job runs in the background, as one that was submitted does.
        job.resume()
        try:
            assert process.wait(400) == 0
            assert job.status.phase == "Succeeded"
        finally:
            job.delete()
    assert Counter(script.episodes("began")) == Counter([*stored(command.run_folder), first, second])


def test_check_shows_the_columns_that_the_agent_gets(command):
    shown = finetune("check", command.folder / "job.yaml", "--show", 2).stdout
    assert "Row 2: the agent gets these columns\nn: 1\n" in shown
    assert "Tokens" not in shown
    found = json.loads(finetune("check", command.folder / "job.yaml", "--show", 1, "-o", "json").stdout)
    assert (found["rows"], found["samples"]) == (8, [{"sequences": [], "columns": {"n": 0}}])


NOTEBOOK = """
import asyncio, resource
from finetune_client import Client

resource.setrlimit(resource.RLIMIT_NOFILE, (256, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
training = asyncio.Barrier(512)

async def episode(client, model, generation, n):
    # The held-out rows have the numbers from 8.
    if n < 8:
        await training.wait()
    await client.chat.completions.create(model=model, messages=[{"role": "user", "content": f"Task {n}"}])
    return 1 / n

settings = {"grpo.generations": 64, "rollouts.concurrency": 512, "data.eval": [{"path": "held-out.jsonl"}]}
job = Client.local("runs").submit("job.yaml", set=settings | {"training": {"maxSteps": 1, "batchSize": 8}})
try:
    await job.run_agent(episode, concurrency=512)
finally:
    job.delete()
"""


@pytest.mark.matrix
def test_a_notebook_runs_512_episodes_at_once_and_the_evaluation(command):
    import nbclient
    import nbformat

    (command.folder / "held-out.jsonl").write_text('{"n": 8}\n')
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(NOTEBOOK)])
    nbclient.execute(notebook, cwd=str(command.folder), timeout=500, kernel_name="python3")

    ((failed, held_out),) = ((line["failedEpisodes"], line["evalReward"]) for line in command.metrics)
    assert (failed, held_out) == (64, 1 / 8)
    assert "    64  The agent raised ZeroDivisionError" in finetune("episodes", command.run_folder).stdout
    assert len(json.loads(finetune("episodes", command.run_folder, "-o", "json").stdout)) == 448
    assert "Step" not in (evaluation := finetune("episodes", command.run_folder, "--eval").stdout)
    assert "Task 8" in evaluation
