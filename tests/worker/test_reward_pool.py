"""How many processes the rewards get, what those share, and that none is left behind."""

import asyncio
import os
import sys
from subprocess import PIPE

import psutil
import pytest

from finetune_worker.common.errors import InvalidReward
from finetune_worker.rollout.forking import launcher, pool
from finetune_worker.rollout.forking.pool import processes_to_add
from finetune_worker.rollout.forking.usage import Usage, free_memory
from tests.support import simulated_cuda
from tests.support.cluster.checkout import ROOT
from tests.support.command import is_alive
from tests.support.functions import MEET, exchange, processes_named, rewards_of, score_all, until
from tests.support.waiting import wait_for

pytestmark = pytest.mark.slow


def values_of(source, count, **options):
    async def test():
        async with rewards_of(source, **options) as rewards:
            return await score_all(rewards, [exchange(seed=seed, n=seed) for seed in range(count)])

    return asyncio.run(test())


def meeting(folder, source):
    (folder / "met").mkdir()
    return f"FOLDER = {str(folder / 'met')!r}\n{MEET}\n{source}"


@pytest.mark.parametrize("prefix", ["", "async "])
def test_calls_that_block_get_a_process_each_up_to_the_concurrency(tmp_path, prefix):
    source = meeting(tmp_path, f"{prefix}def reward(): meet(12); return os.getpid()")
    assert len(set(values_of(source, 40, concurrency=12))) == 12


def test_async_calls_share_one_process_up_to_the_concurrency():
    source = """
import asyncio
inside, everyone = set(), asyncio.Barrier(12)
async def reward(n):
    inside.add(n)
    await everyone.wait()
    most = len(inside)
    inside.remove(n)
    return most
"""
    assert max(values_of(source, 36, concurrency=12)) == 12


@pytest.mark.parametrize(
    "work",
    [
        "sum(range(10**6))",
        pytest.param("subprocess.run([sys.executable, '-Sc', 'sum(range(10**6))'])", marks=pytest.mark.matrix),
    ],
)
def test_calls_that_compute_get_no_more_processes_than_there_are_cores(work, monkeypatch):
    monkeypatch.setattr(pool, "usable_cores", lambda: 2)
    # Between its child's end and its own waking, a process may be taken for one that waits.
    source = f"import os, subprocess, sys\ndef reward(): {work}; return os.getpid()"
    assert len(set(values_of(source, 32))) <= (12 if "subprocess" in work else 2)


@pytest.mark.parametrize(
    ("busy", "starting", "has_answered", "count"),
    [
        ([Usage(running=0)] * 2, 0, True, 4 + 6),
        ([Usage(running=1)], 1, True, 2),
        ([Usage(running=4), Usage(running=0)], 0, True, 0),
        ([Usage(running=0)], 4, True, 0),
        ([Usage(running=0)], 0, False, 3),
        ([Usage(running=1)], 0, False, 0),
        ([Usage(running=0, memory=2**30)], 0, False, 0),
    ],
)
def test_the_pool_grows_while_calls_wait_or_cores_are_free(busy, starting, has_answered, count):
    assert processes_to_add(busy, starting, 4, has_answered) == count


@pytest.mark.parametrize("loads", ["model()", ""], ids=["at import", "in its first call"])
def test_a_reward_with_a_large_model_is_not_copied_beyond_a_share_of_the_memory(monkeypatch, loads):
    monkeypatch.setattr(pool, "free_memory", lambda: 2**30)
    source = f"""
import functools, os, time
model = functools.cache(lambda: b"x" * 200 * 2**20)
{loads}
def reward(): model(); time.sleep(0.03); return os.getpid()
"""
    assert len(set(values_of(source, 16))) == 1


def test_a_library_that_loads_a_large_model_is_not_imported_by_the_fork_server_too(monkeypatch, tmp_path):
    (tmp_path / "scorer.py").write_text("print(file=open(__file__ + '.log', 'a')); model = b'x' * 2**26")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    for module in (launcher, pool):
        monkeypatch.setattr(module, "free_memory", lambda: 2**27)
    assert values_of("import scorer\nreward = lambda: 1", 2) == [1, 1]
    assert (tmp_path / "scorer.py.log").read_text() == "\n"


@pytest.mark.matrix
def test_get_event_loop_works_in_processes_forked_after_openai_was_warmed_up(tmp_path):
    source = """
import asyncio, openai
def reward(n):
    meet(2)
    return asyncio.get_event_loop().run_until_complete(asyncio.sleep(0, n))
"""
    assert values_of(meeting(tmp_path, source), 2) == [0, 1]


@pytest.mark.simulated_cuda
def test_a_reward_on_a_gpu_keeps_to_one_process(monkeypatch, tmp_path):
    for name, value in simulated_cuda.environment(gpus=1, tally=tmp_path / "tally").items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    source = """
import os, time, torch
weight = torch.ones(2, device="cuda")
def reward(): time.sleep(0.1); return (weight.sum() * os.getpid()).item()
"""
    assert len(set(values_of(source, 24))) == 1


def test_the_containers_limit_counts_and_its_cache_does_not(tmp_path):
    files = {"memory.max": "1000", "memory.current": "900", "memory.stat": "anon 600\ninactive_file 300\n"}
    files = {f"sys/fs/cgroup/pod/{name}": text for name, text in files.items()}
    for name, text in (files | {"sys/fs/cgroup/pod/a/memory.max": "max", "proc/self/cgroup": "0::/pod/a\n"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == 400


LIBRARIES = {
    "plain": "SETTING = os.environ.get('SETTING')",
    "with_socket": "import socket; kept = socket.socketpair()",
    "with_thread": "import threading; threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "with_child": "import subprocess; kept = subprocess.Popen(['sleep', '600'])",
    "needs_own": "import own",
}


def test_processes_share_the_import_of_a_library_but_nothing_that_is_alive_or_the_users(tmp_path, monkeypatch):
    for folder, modules in {"site": LIBRARIES, "code": {"own": ""}}.items():
        (tmp_path / folder).mkdir()
        for name, text in modules.items():
            (tmp_path / folder / f"{name}.py").write_text(f"import os\nPID = os.getpid()\n{text}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)
    source = f"""
assert "SETTING" not in os.environ
os.environ["SETTING"] = "before the import"
import {", ".join(LIBRARIES)}, own
def reward():
    meet(3)
    assert {{one.PID for one in (with_socket, with_thread, with_child, needs_own, own)}} == {{os.getpid()}}
    assert plain.SETTING == "before the import"
    return plain.PID == os.getpid()
"""
    assert sorted(values_of(meeting(tmp_path, source), 3, folder=tmp_path / "code")) == [0, 0, 1]


def test_a_module_that_works_in_one_process_only_keeps_working(tmp_path, caplog):
    source = f"""
import fcntl, os, time
fcntl.flock(lock := open({str(tmp_path / "lock")!r}, "w"), fcntl.LOCK_EX | fcntl.LOCK_NB)
def reward():
    while not os.path.exists({str(tmp_path / "go")!r}): time.sleep(0.02)
    return os.getpid()
"""

    async def test():
        async with rewards_of(source) as rewards:
            values = asyncio.create_task(score_all(rewards, [exchange()] * 4))
            await until(lambda: "The rewards stay at 1 processes, since another could not start" in caplog.text)
            (tmp_path / "go").touch()
            assert len(set(await values)) == 1

    asyncio.run(test())


def test_one_that_hangs_is_killed_with_all_that_it_started(tmp_path):
    source = f"""
import subprocess, time
def reward():
    subprocess.run("sleep 600 & echo $! >{tmp_path}/pid", shell=True, start_new_session=True)
    time.sleep(600)
"""

    async def test():
        async with rewards_of(source, rewardTimeoutSeconds=2) as rewards:
            with pytest.raises(InvalidReward, match=r"r0 hung: .* within 2 s for rows.jsonl, line 3.*rewardTimeout"):
                await rewards.score(exchange())
            await until(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())))

    asyncio.run(test())


def test_the_async_call_that_crashes_a_shared_process_is_the_one_to_be_blamed(tmp_path):
    source = f"""
import asyncio, os
async def reward(n):
    while n != 2 and not os.path.exists({str(tmp_path / "crashed")!r}):
        await asyncio.sleep(0.02)
    if n == 2:
        open({str(tmp_path / "crashed")!r}, "w")
        os._exit(3)
    return n
"""

    async def test():
        async with rewards_of(source) as rewards:
            calls = (rewards.score(exchange(n=n, where=f"row {n}")) for n in range(3))
            return await asyncio.gather(*calls, return_exceptions=True)

    *values, error = asyncio.run(test())
    assert values == [{"r0": 0}, {"r0": 1}]
    assert "The reward r0 ended its process with the exit code 3 for row 2." in str(error)


def test_cancelled_calls_leave_no_process_at_work_and_no_slot_taken(tmp_path):
    async def test():
        async with rewards_of(meeting(tmp_path, "reward = lambda n: n or meet(99)"), concurrency=2) as rewards:
            calls = asyncio.create_task(score_all(rewards, [exchange(n=0)] * 4))
            await until(lambda: len(list((tmp_path / "met").iterdir())) == 2)
            calls.cancel()
            await until(lambda: not processes_named("rewards"))
            assert await score_all(rewards, [exchange(n=1)] * 4) == [1] * 4

    asyncio.run(test())


RANK = """
import asyncio, sys
from tests.support.functions import exchange, rewards_of, score_all
async def main():
    async with rewards_of(sys.argv[1]) as rewards:
        print(await score_all(rewards, [exchange()] * 2), flush=True)
        sys.stdin.read()
asyncio.run(main())
"""
KEEPS_CHILDREN = """
import concurrent.futures, subprocess
pool = concurrent.futures.ProcessPoolExecutor(1)
subprocess.run("sleep 600 &", shell=True, start_new_session=True)
def reward():
    meet(2)
    return pool.submit(os.getpid).result()
"""


def test_no_process_outlives_a_rank_that_is_killed_even_if_all_are_frozen(tmp_path):
    command = [sys.executable, "-c", RANK, meeting(tmp_path, KEEPS_CHILDREN)]
    with psutil.Popen(command, stdin=PIPE, stdout=PIPE, cwd=ROOT) as rank:
        assert rank.stdout.readline()
        started = rank.children(recursive=True)
        assert {process.name() for process in started} == {"fork-server", "rewards", "sleep", "supervisor"}
        for process in started:
            process.suspend()
        rank.kill()
    wait_for(lambda: not any(map(is_alive, started)), "the reward's processes to end")
