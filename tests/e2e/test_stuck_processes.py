"""Under `finetune run`, neither a reward's pool of processes nor a frozen node agent holds the command up."""

import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.support.command import Command, is_alive
from tests.support.models import prompts, write_rows
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

# The reward slows the job down for as long as the file `hold` exists.
POOL = """
import os, time
from concurrent.futures import ProcessPoolExecutor
pool = ProcessPoolExecutor(2)
def reward(completion):
    print("The key is", os.environ["JUDGE_KEY"])
    time.sleep(0.2 * os.path.exists("hold"))
    return pool.submit(len, completion).result()
"""


@pytest.fixture
def command(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "correct-horse")
    (tmp_path / "hold").touch()
    grpo = {"generations": 2, "maxNewTokens": 2, "rewards": [{"name": "length", "source": POOL}]}
    rows = write_rows(tmp_path / "prompts.jsonl", prompts(4))
    command = Command(tmp_path, tiny_model(), rows, method="grpo", grpo=grpo, training={"maxSteps": 40, "batchSize": 2})
    yield command
    command.kill()


def send(processes, number):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def wait_until_gone(processes):
    wait_for(lambda: not any(map(is_alive, processes)), "the workers and the reward's pool to go")


def test_a_reward_with_a_pool_obeys_ctrl_c_outlives_no_node_agent_and_lets_the_command_exit(command):
    command.start().wait_for_step(2)
    assert len(command.processes("rewards")) >= 3
    processes = command.processes()
    command.process.send_signal(signal.SIGINT)
    assert command.wait() == 128 + signal.SIGINT
    assert command.status["checkpoint"]["step"] == len(command.metrics)
    wait_until_gone(processes)

    command.start("--set", "checkpoint.everySteps=1").wait_for_step(len(command.metrics) + 2)
    processes, (agent,) = command.processes(), command.processes("agent")
    agent.kill()
    wait_until_gone(processes)
    command.wait_for_step(len(command.metrics) + 2)
    processes = command.processes()
    (command.folder / "hold").unlink()
    assert command.wait() == 0, command.stderr
    assert (command.status["attempt"], command.status["failures"], len(command.metrics)) == (2, 1, 40)
    wait_until_gone(processes)

    logs = [path.read_text() for path in sorted(command.run_folder.glob("logs/*.log"))]
    assert ["The key is $JUDGE_KEY" in log and "correct-horse" not in log for log in logs] == [True] * 3


def test_a_frozen_node_is_replaced_but_a_pause_of_everything_is_no_fault(command):
    command.start("--set", "failurePolicy.hangTimeoutSeconds=12").wait_for_step(2)
    everything = [psutil.Process(command.process.pid), *command.processes()]
    send(everything, signal.SIGSTOP)
    # The pause's length is the test's input. It outlasts the hang timeout, and a poll of the node agent.
    time.sleep(30)
    send(everything, signal.SIGCONT)
    command.wait_for_step(len(command.metrics) + 3)
    assert {line["attempt"] for line in command.metrics} == {1}

    frozen = command.processes()
    send(frozen, signal.SIGSTOP)
    (command.folder / "hold").unlink()
    assert command.wait() == 0, command.stderr
    counts = [command.status[name] for name in ("attempt", "preemptions", "failures")]
    assert (counts, "so it is frozen or cut off" in command.stderr) == ([2, 1, 0], True), command.stderr
    wait_until_gone(frozen)
