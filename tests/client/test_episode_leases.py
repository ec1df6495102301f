"""A script that drives a job's episodes: what it gets, and what happens when either side goes away."""

import asyncio
import json
import signal
import stat
import subprocess
import sys
import threading
import urllib.error
import urllib.request
from asyncio import wrap_future

import numpy as np
import openai
import pytest

from finetune_api.episode_leases import KEYS_FOLDER, ROUTE, keys_file
from finetune_client import EpisodeOver, InvalidArgument, JobFailed, JobNotFound
from finetune_client.episodes import session
from finetune_client.episodes.connection import connected
from finetune_client.errors import ConnectionLost
from finetune_worker.rollout.calls import EpisodeFailed
from tests.client.offering import OfferingJob
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(120)

HOLDING_SCRIPT = """
import asyncio, sys
sys.modules["torch"] = None
from finetune_client import Client

async def main():
    async for task in Client.local(sys.argv[1]).get("job").episodes():
        print("leased", flush=True)
        input()
        print(await task.finish(9), flush=True)

asyncio.run(main())
"""


@pytest.fixture
def job(tmp_path):
    yield (job := OfferingJob(tmp_path))
    job.close()


async def ask(client, text):
    answer = await client.chat.completions.create(model="policy", messages=[{"role": "user", "content": text}])
    return answer.choices[0].message.content


async def until(condition, what):
    return await asyncio.to_thread(wait_for, condition, what, interval=0.02)


async def finish_one(job, reward):
    episodes = job.handle().episodes()
    return await (await anext(episodes)).finish(reward)


def test_the_plain_loop_runs_episodes_and_ends_with_the_job(job):
    rewards = [job.offer(n=n, text="ü\ud800") for n in range(3)]

    async def script():
        async for task in job.handle().episodes():
            assert (task.step, task.generation, task.model, task.row["text"]) == (3, 1, "policy", "ü\ud800")
            assert await ask(task.client, "é" * 2**21) == f"{task.row['n']}: {'é' * 2**21}"
            with pytest.raises(openai.BadRequestError, match="Full"):
                await ask(task.client, "too long")
            assert await task.finish([np.float32(0.5), True, None][task.row["n"]])
            if task.row["n"] == 2:
                assert [reward.result(30) for reward in rewards] == [0.5, 1.0, None]
                job.end_attempt("Succeeded")

    asyncio.run(script())
    assert job.abandoned == []


def test_an_agent_may_block_the_event_loop_with_a_synchronous_client(job):
    reward = job.offer()

    async def script():
        async for task in job.handle().episodes():
            client = openai.OpenAI(base_url=task.base_url, api_key=task.api_key)
            answer = client.chat.completions.create(model=task.model, messages=[{"role": "user", "content": "hi"}])
            assert await task.finish(len(answer.choices[0].message.content))
            break

    asyncio.run(script())
    assert reward.result(30) == len("0: hi")


@pytest.mark.parametrize(
    "reward", ["1.0", float("nan"), float("inf"), [1], {"score": 1}, 10**400, 1e200, np.ones(2), 1j]
)
def test_a_nonsense_reward_is_an_error_in_the_script_and_the_task_stays_open(job, reward):
    offered = job.offer()

    async def script():
        async for task in job.handle().episodes():
            with pytest.raises(InvalidArgument, match=r"rows\.jsonl, line 1: a reward is None or a number"):
                await task.finish(reward)
            await task.finish(2)
            with pytest.raises(InvalidArgument, match="finished already"):
                await task.finish(3)
            break

    asyncio.run(script())
    assert offered.result(30) == 2


def test_a_failure_reaches_the_job_with_its_traceback_and_so_does_a_dropped_task(job):
    raised, dropped = job.offer(n=0), job.offer(n=1)

    async def script():
        episodes = job.handle().episodes()
        task = await anext(episodes)
        with pytest.raises(KeyError) as raising:
            task.row["missing"]
        assert await task.fail(raising.value)
        await anext(episodes)
        await until(dropped.done, "the dropped task")

    asyncio.run(script())
    assert isinstance(failure := raised.exception(30), EpisodeFailed)
    assert str(failure) == "raised KeyError: 'missing'"
    assert 'task.row["missing"]' in failure.traceback
    assert "without calling finish()" in str(dropped.exception())


@pytest.mark.slow
def test_leaving_the_loop_gives_the_episode_back_and_the_job_says_what_it_waits_for(job, capsys):
    reward = job.offer()

    async def script():
        async for task in job.handle().episodes():  # noqa: B007
            break
        # This blocks the event loop, as a notebook's next cell may.
        waiting = wait_for(lambda: job.abandoned and job.waits and job.waits[-1], "the report")
        assert (waiting.kind, waiting.reason) == ("Waiting", "WaitingForAgent")
        assert f"Client.local('{job.storage}').get('job').episodes()" in waiting.message
        with pytest.raises(EpisodeOver, match="given back when the loop"):
            await ask(task.client, "hi")
        assert await task.finish(9) is False
        assert await finish_one(job, 1)

    asyncio.run(script())
    assert (reward.result(30), job.waits[-1]) == (1, None)
    assert "its result is not used" in capsys.readouterr().err


def test_a_task_that_is_at_work_when_the_loop_is_left_may_still_finish(job, monkeypatch):
    monkeypatch.setattr(session, "_IDLE_SECONDS", 600)
    reward = job.offer()

    async def script():
        task = await anext(job.handle().episodes())
        return await task.finish(len(await ask(task.client, "hi")))

    assert asyncio.run(script())
    assert reward.result(30) == 5


def test_an_episode_that_nobody_waits_for_any_more_goes_back(job):
    async def script():
        episodes = job.handle().episodes()
        first = job.offer(n=0)
        await (await anext(episodes)).finish(0)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(anext(episodes), 0.05)
        second = job.offer(n=1)
        await until(lambda: job.abandoned == [1], "the episode's return")
        await (await anext(episodes)).finish(1)
        return first.result(30), second.result(30)

    assert asyncio.run(script()) == (0, 1)


@pytest.mark.slow
@pytest.mark.parametrize("fate", [signal.SIGKILL, pytest.param(signal.SIGSTOP, marks=pytest.mark.matrix)])
def test_a_script_that_is_killed_or_falls_silent_loses_its_episode_to_another(job, fate):
    reward, command = job.offer(), [sys.executable, "-c", HOLDING_SCRIPT, job.storage]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as script:
        try:
            assert script.stdout.readline() == "leased\n"
            script.send_signal(fate)
            assert asyncio.run(finish_one(job, 1))
            if fate == signal.SIGSTOP:
                script.send_signal(signal.SIGCONT)
                print(file=script.stdin, flush=True)
                assert script.stdout.readline() == "False\n"
        finally:
            script.kill()
    assert (reward.result(30), job.abandoned) == (1, [0])


def test_a_call_that_is_under_way_when_the_attempt_dies_is_answered_by_the_next(job):
    job.offer(n=0)

    async def script():
        episodes = job.handle().episodes()
        task = await anext(episodes)
        call = asyncio.create_task(ask(task.client, "slowly"))
        await until(lambda: job.calls, "the call")
        job.end_attempt("Suspended")
        await task.until_lost()
        job.start_attempt()
        reward = job.offer(n=1)
        assert await call == "1: slowly"
        # The agent's loop ends as it would have, at grpo.maxCalls.
        assert [await ask(task.client, "on") for _ in range(4)] == ["1: on"] * 4
        with pytest.raises(openai.BadRequestError, match="maxCalls"):
            await ask(task.client, "on")
        assert await task.finish(9) is False
        assert await (await anext(episodes)).finish(1)
        return reward.result(30)

    assert asyncio.run(script()) == 1
    # The episode that lent its endpoint started afresh each time, so it has recorded none of those calls.
    assert job.abandoned == [1] * 5
    assert [path.name for path in (job.storage / "job" / KEYS_FOLDER).iterdir()] == ["2.json"]


def test_a_fault_of_the_server_ends_the_episode_in_the_job_and_raises_nothing_in_the_script(job):
    faulty = job.offer(n=0)

    async def script():
        episodes = job.handle().episodes()
        task = await anext(episodes)
        job.offer(n=1)
        return await ask(task.client, "break episode 0"), await task.finish(1)

    assert asyncio.run(script()) == ("1: break episode 0", False)
    assert "met a fault of the job's server: " in str(faulty.exception(30))


def test_a_failed_job_raises_from_the_call_under_way_and_from_the_loop(job):
    job.offer()

    async def script():
        episodes = job.handle().episodes()
        task = await anext(episodes)
        call = asyncio.create_task(ask(task.client, "slowly"))
        await until(lambda: job.calls, "the call")
        job.end_attempt("Failed", reason="InvalidAgent", message="All have failed.")
        for awaited in (call, anext(episodes), anext(job.handle().episodes())):
            with pytest.raises(JobFailed, match="InvalidAgent: All have failed"):
                await awaited
        assert await task.finish(1) is False

    asyncio.run(script())


def test_a_deleted_job_and_one_without_an_external_agent_are_errors(job):
    handle, stored = job.handle(), job.record.read()
    job.record.write(stored | {"spec": stored["spec"] | {"grpo": {"agent": {"entrypoint": "shop:episode"}}}})
    with pytest.raises(InvalidArgument, match="offers no episodes to a script"):
        handle.episodes()
    job.record.write(stored)

    async def script():
        episodes = handle.episodes()
        (job.record.folder / "job.json").unlink()
        await anext(episodes)

    with pytest.raises(JobNotFound):
        asyncio.run(script())


def test_finding_a_port_is_not_enough_for_another_user(job):
    job.offer()

    def status_of(url):
        with pytest.raises(urllib.error.HTTPError) as refusal:
            urllib.request.urlopen(urllib.request.Request(url, headers={"Authorization": "Bearer güess"}))
        return refusal.value.code

    async def script():
        episodes = job.handle().episodes()
        return status_of(f"{(await anext(episodes)).base_url}/models")

    assert status_of(f"http://127.0.0.1:{job.port}{ROUTE}") == asyncio.run(script()) == 401
    assert stat.S_IMODE((job.storage / "job" / KEYS_FOLDER).stat().st_mode) == 0o700


def test_a_script_takes_no_episodes_from_a_program_that_lacks_the_jobs_key(job):
    file, handle = job.storage / "job" / keys_file(1), job.handle()
    file.write_text(json.dumps(json.loads(file.read_text()) | {"job": "another"}))

    async def script():
        async with connected(handle._backend, handle._stored, job.port):
            pass

    with pytest.raises(ConnectionLost, match="is not the job"):
        asyncio.run(script())


@pytest.mark.parametrize("count", [16, pytest.param(512, marks=pytest.mark.matrix)])
def test_two_scripts_run_all_episodes_at_once_and_an_exception_fails_only_its_own(job, count):
    rewards, barrier = [job.offer(n=n, unused=0) for n in range(count)], asyncio.Barrier(count)

    async def episode(client, generation, n):
        await barrier.wait()
        assert await ask(client, "hi") == f"{n}: hi"
        return generation / n

    async def script():
        scripts = asyncio.gather(*(job.handle().run_agent(episode, concurrency=count // 2) for _ in range(2)))
        await asyncio.gather(*map(wrap_future, rewards), return_exceptions=True)
        job.end_attempt("Succeeded")
        await scripts

    asyncio.run(script())
    assert "raised ZeroDivisionError" in str(rewards[0].exception())
    assert [reward.result() for reward in rewards[1:]] == [1 / n for n in range(1, count)]


def test_a_def_that_hangs_gives_up_its_place_when_the_job_times_it_out(job):
    hanging, began, released = job.offer(n=0), threading.Event(), threading.Event()

    def episode(base_url, api_key, **row):
        began.set()
        return row["n"] or released.wait()

    async def script():
        running = asyncio.create_task(job.handle().run_agent(episode, concurrency=1))
        await until(began.is_set, "the agent")
        hanging.cancel()
        assert await wrap_future(job.offer(n=4)) == 4
        job.end_attempt("Failed", reason="Crashed")
        await running

    with pytest.raises(JobFailed):
        asyncio.run(script())
    released.set()


@pytest.mark.parametrize(
    ("episode", "problem"),
    [(lambda question: 1, "takes `question`, which is none of the row's columns"), (lambda: "good", "not 'good'")],
)
def test_a_mistake_in_the_function_itself_ends_the_script_and_fails_no_episode(job, episode, problem):
    reward = job.offer(n=0)
    with pytest.raises(InvalidArgument, match=problem):
        asyncio.run(job.handle().run_agent(episode))
    assert asyncio.run(finish_one(job, 1))
    assert reward.result(30) == 1
