"""Users' functions, called one at a time in their real process."""

import re
import sys
from subprocess import PIPE

import psutil
import pytest

from finetune_api.how import FailurePolicy
from finetune_api.what import Reward
from finetune_worker.common.errors import InvalidReward
from finetune_worker.rollout.functions import FunctionClient, require_python
from finetune_worker.rollout.supervisor import KILL_ALL
from finetune_worker.rollout.user_code import UserCode
from tests.support.command import is_alive
from tests.support.waiting import wait_for

CELLS = {"prompt": [{"role": "user"}], "the answer": 1.5, "n": 2}


def score(client, completion="", seed=0):
    return client.call_each({**CELLS, "completion": completion}, "rows.jsonl, line 3", seed)


@pytest.fixture
def rewards():
    before = psutil.Process().children()

    def start(*sources, **policy):
        listed = [Reward(name=f"r{index}", source=source) for index, source in enumerate(sources)]
        return FunctionClient("reward", listed, FailurePolicy.model_validate(policy), UserCode())

    yield start
    for process in psutil.Process().children():
        if process not in before:
            process.send_signal(KILL_ALL)


def test_each_gets_its_own_copy_of_the_columns_that_it_takes_and_may_return_any_kind_of_number(rewards):
    sources = [
        "def reward(prompt, completion, **row): print('noise'); return len(prompt.pop()) + row['the answer']",
        "def reward(prompt, completion): return len(prompt) == 1 and completion == 'é\\n'",
        "import numpy\ndef reward(n): return numpy.float32(n) > 1",
        "from decimal import Decimal\nfrom dataclasses import dataclass\n@dataclass\nclass A:\n  n: 'int'\n"
        "reward = lambda n: Decimal(A(n).n) / 8",
        "import asyncio\nasync def reward(n): return await asyncio.sleep(0, n + 1)",
    ]
    assert score(rewards(*sources), "é\n") == [2.5, 1, 1, 0.25, 3]


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return row['answer']", "raised KeyError at its line 2 ('answer')"),
        ("raise SystemExit(0)", "raised SystemExit at its line 2 (0)"),
        ("import os; os._exit(3)", "ended its process with the exit code 3"),
        ("pass", "returned None instead of a number"),
        ("return '1.0'", "returned a value of type str instead of a number"),
        ("return [1.0]", "returned a value of type list instead of a number"),
        ("return float('nan')", "returned nan instead of a finite number"),
        ("return -float('inf')", "returned -inf instead of a finite number"),
        ("return 1e200", "returned a number too large to compute with (1e+200)"),
    ],
)
def test_a_bad_one_is_named_with_the_row(rewards, body, problem):
    with pytest.raises(InvalidReward, match=re.escape(f"The reward r1 {problem} for rows.jsonl, line 3. ")):
        score(rewards("reward = lambda: 0", f"def reward(**row):\n    {body}"))


@pytest.mark.parametrize("field", ["rewardTimeoutSeconds", "hangTimeoutSeconds"])
def test_one_that_hangs_is_killed_with_all_that_it_started(rewards, tmp_path, field):
    source = f"""
import pathlib, re, subprocess
def reward():
    pathlib.Path({str(tmp_path / "pid")!r}).write_text(str(subprocess.Popen(["sleep", "600"]).pid))
    return re.match("(a*)*b", "a" * 99)
"""
    with pytest.raises(InvalidReward, match=f"r0 hung: .* within 2 s for rows.jsonl, line 3.*{field}"):
        score(rewards(source, **{field: 2}))
    pid = int((tmp_path / "pid").read_text())
    wait_for(lambda: not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid)), "its child to end")


def test_one_that_is_killed_is_not_blamed_for_good(rewards):
    with pytest.raises(ChildProcessError, match=r"the reward r0 was killed for rows\.jsonl, line 3"):
        score(rewards("import os\nreward = lambda: os.kill(os.getpid(), 9)"))


@pytest.mark.parametrize(
    ("source", "problem"),
    [("def score(): ...", "defines no function named reward"), ("import nowhere", "raised ModuleNotFoundError")],
)
def test_one_that_cannot_be_loaded_is_refused_before_any_row(rewards, source, problem):
    with pytest.raises(InvalidReward, match=f"The reward r0 {problem}.* as it was loaded"):
        rewards(source)


def test_syntax_is_checked_without_running_anything():
    require_python("reward", [Reward(name="fine", source="raise SystemExit")])
    with pytest.raises(InvalidReward, match=r"The reward typo is not valid Python: .*line 2"):
        require_python("reward", [Reward(name="typo", source="import re\ndef reward() return 1")])


KEEPS_CHILDREN = """
import concurrent.futures, os, subprocess
pool = concurrent.futures.ProcessPoolExecutor(2)
subprocess.run("sleep 600 &", shell=True, start_new_session=True)
def reward():
    return pool.submit(os.getpid).result()
"""


def test_no_process_of_a_reward_outlives_a_rank_that_is_killed():
    script = (
        "import sys; from finetune_api.how import FailurePolicy; from finetune_api.what import Reward;"
        "from finetune_worker.rollout.functions import FunctionClient, UserCode;"
        "client = FunctionClient('reward', [Reward(name='a', source=sys.argv[1])], FailurePolicy(), UserCode());"
        "print(client.call_each({}, '', 0), flush=True); sys.stdin.read()"
    )
    with psutil.Popen([sys.executable, "-c", script, KEEPS_CHILDREN], stdin=PIPE, stdout=PIPE) as rank:
        assert rank.stdout.readline()
        started = rank.children(recursive=True)
        assert sorted(process.name() for process in started) == ["rewards"] * 3 + ["sleep", "supervisor"]
        rank.kill()
    wait_for(lambda: not any(map(is_alive, started)), "the reward's processes to end")


def test_the_death_of_one_is_seen_although_its_pool_holds_the_connection(rewards):
    client = rewards(f"{KEEPS_CHILDREN}\nreward()\nreward = lambda: os._exit(3)")
    with pytest.raises(InvalidReward, match="ended its process with the exit code 3"):
        score(client)
