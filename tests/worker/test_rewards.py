"""What users' rewards are called with and may return, in their real processes."""

import asyncio
import json
import random
import re

import numpy as np
import pytest
from trl import rewards as trl_rewards

from finetune_worker.common.errors import InvalidReward
from tests.support.functions import WHERE, exchange, rewards_of, score_all

pytestmark = pytest.mark.slow

CHAT = [{"role": "user", "content": "Add 1 and 2."}]


def scored(functions, one, **options):
    async def test():
        async with rewards_of(*functions, **options) as rewards:
            return await (rewards.score_group(one) if isinstance(one, list) else rewards.score(one))

    return asyncio.run(test())


def recorder(file, parameters):
    """A reward that appends its arguments to a file."""
    return f"""
import json
def reward({parameters}):
    given = dict(locals())
    print(json.dumps(given, default=lambda one: getattr(one, "__dict__", {{}})), file=open({str(file)!r}, "a"))
    return [0] * len(given["completions"]) if "completions" in given else 0
"""


def test_each_gets_its_own_copy_of_the_arguments_and_may_return_any_kind_of_number_or_none():
    sources = [
        "def reward(prompt, **row): return len(prompt.pop()) + row['the answer']",
        "def reward(prompt, completion): return len(prompt) == 1 and completion == 'é\\n\\ud800'",
        "from decimal import Decimal\nreward = lambda n: Decimal(n) / 8",
        "import asyncio\nasync def reward(n): return await asyncio.sleep(0, n + 1)",
        "import asyncio\nreward = lambda n: asyncio.sleep(0, n + 2)",
        "import asyncio\nreward = lambda n: asyncio.run(asyncio.sleep(0, n + 3))",
        "def reward(): pass",
    ]
    values = scored(sources, exchange("é\n\ud800", prompt=CHAT, n=2, **{"the answer": 1.5}))
    assert list(values.items()) == [(f"r{i}", value) for i, value in enumerate([3.5, 1, 0.25, 3, 4, 5, None])]


def test_a_column_wins_over_a_new_argument_but_not_over_the_prompt_or_the_completion(tmp_path):
    plain, clashing = exchange("a", prompt="b"), exchange("a", prompt="b", messages=1, raw_completion=2)
    clashing.columns.update(prompt="with the answer", completion="the answer")

    async def test():
        async with rewards_of(
            recorder(tmp_path / "seen", "**row"), recorder(tmp_path / "named", "messages, raw_completion")
        ) as rewards:
            await rewards.score(plain)
            await rewards.score(clashing)

    asyncio.run(test())
    assert [json.loads(line)["row"] for line in (tmp_path / "seen").read_text().splitlines()] == [
        {"prompt": "b", "completion": "a"},
        {"prompt": "b", "completion": "a", "messages": 1, "raw_completion": 2},
    ]
    named = [json.loads(line) for line in (tmp_path / "named").read_text().splitlines()]
    assert [(each["messages"], each["raw_completion"]) for each in named] == [(plain.messages, "a<|end|>"), (1, 2)]


def test_a_reward_of_groups_gets_lists_in_trls_shapes(tmp_path):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    turns = [{"role": "assistant", "content": None, "tool_calls": [call]}, {"role": "tool", "content": "3"}]
    thought = [{"role": "assistant", "content": "3", "reasoning_content": "hm"}]
    chats = [exchange("<think>hm</think>3", prompt=CHAT, turns=thought), exchange(prompt=CHAT, turns=turns)]

    async def test():
        async with rewards_of("reward = lambda: 1", recorder(tmp_path / "seen", "completions, **others")) as rewards:
            assert (rewards.of_episodes, rewards.of_groups) == (["r0"], ["r1"])
            await rewards.score_group([exchange(text, prompt="p", ids=[7], answer=3) for text in "ab"])
            await rewards.score_group(chats)

    asyncio.run(test())
    of_text, of_chat = map(json.loads, (tmp_path / "seen").read_text().splitlines())
    assert of_text == {
        "completions": ["a", "b"],
        "others": {
            "prompts": ["p", "p"],
            "completion_ids": [[7], [7]],
            "answer": [3, 3],
            "trainer_state": {"global_step": 2, "max_steps": 10},
            "log_extra": {},
            "log_metric": {},
        },
    }
    parsed = call | {"function": {"name": "add", "arguments": {"a": 1}}}
    assert of_chat["others"]["prompts"] == [CHAT, CHAT]
    assert of_chat["completions"] == [
        [{"role": "assistant", "content": "<think>hm</think>3"}],
        [{"role": "assistant", "content": "", "tool_calls": [parsed]}, turns[1]],
    ]


def test_trls_own_rewards_work_unchanged(capfd):
    texts, ids = ["<think>a</think>b", "b"], [[1, 2, 1, 2, 1, 2], [1, 2, 3]]
    functions = [
        "trl.rewards:think_format_reward",
        "from trl.rewards import get_repetition_penalty_reward as get\nreward = get(2)",
        "from trl.rewards import get_soft_overlong_punishment as get\nreward = get(8, 4)",
        "async def reward(completions, log_metric, log_extra, **_):\n"
        "    log_metric('odd', 0.5); log_extra(column='c', values=['\\x1b']); return [None, float('nan')]",
        "import numpy\ndef reward(completions): return numpy.array([numpy.nan, 2], 'float32')",
    ]
    values = scored(functions, [exchange(text, prompt=CHAT, ids=own) for text, own in zip(texts, ids, strict=True)])
    assert [[one[name] for one in values] for name in sorted(values[0])] == [
        trl_rewards.think_format_reward([[{"content": text}] for text in texts]),
        trl_rewards.get_repetition_penalty_reward(2)(ids),
        trl_rewards.get_soft_overlong_punishment(8, 4)(ids),
        [None, None],
        [None, 2],
    ]
    assert all(values[0][name] != values[1][name] for name in ("r0", "r1", "r2"))
    assert re.findall(f"r3 logs for {WHERE}: (.*)", capfd.readouterr().err) == ["'odd' = 0.5", "'c' = ['\\x1b']"]


def test_one_that_names_a_column_called_completions_still_scores_each_episode():
    sources = [
        "def reward(completion, completions): return completions.index(completion)",
        "def reward(completions, **row): return completions.index(row['completion'])",
    ]

    async def test():
        async with rewards_of(*sources) as rewards:
            group = [exchange(text, completions=["x", "b", "a"]) for text in "ab"]
            return await score_all(rewards, group), await rewards.score_group(group)

    assert asyncio.run(test()) == ([2, 1], [{"r1": 2}, {"r1": 1}])


@pytest.mark.parametrize("prefix", ["", "async "])
def test_a_bad_one_is_named_with_the_row_and_the_next_call_still_works(prefix, caplog):
    problems = {
        "{}['key']": "raised KeyError at its line 2 ('key')",
        "sys.exit(0)": "raised SystemExit at its line 2 (0)",
        "os._exit(3)": "ended its process with the exit code 3",
        "'1.0'": "returned a value of type str instead of a number",
        "float('nan')": "returned nan instead of a finite number",
        "1e200": "returned a number too large to compute with (1e+200)",
    }

    async def test():
        async with rewards_of(f"import os, sys\n{prefix}def reward(completion): return eval(completion)") as rewards:
            for expression, problem in problems.items():
                with pytest.raises(InvalidReward, match=re.escape(f"The reward r0 {problem} for {WHERE}. ")):
                    await rewards.score(exchange(expression))
            with pytest.raises(ChildProcessError, match=f"the reward r0 was killed for {WHERE}"):
                await rewards.score(exchange("os.kill(os.getpid(), 9)"))
            assert await rewards.score(exchange("1")) == {"r0": 1}

    asyncio.run(test())
    assert "return eval(completion)" in caplog.text


def test_a_bad_list_is_named():
    problems = {
        "1": "returned a value of type int instead of a list",
        "'ab'": "returned a value of type str instead of a list",
        "[1]": "returned a list of 1 instead of 2",
        "[1, 'a']": "returned a value of type str instead of a number",
        "[1, float('inf')]": "returned inf instead of a finite number",
        "[1, 1e200]": "returned a number too large",
    }

    async def test():
        async with rewards_of("reward = lambda completions: eval(completions[0])") as rewards:
            for expression, problem in problems.items():
                with pytest.raises(InvalidReward, match=f"The reward r0 {problem}.* for {WHERE}"):
                    await rewards.score_group([exchange(expression)] * 2)

    asyncio.run(test())


def test_one_that_cannot_be_loaded_is_refused_before_any_row():
    with pytest.raises(InvalidReward, match=r"The reward r1 raised ModuleNotFoundError.* as it was loaded"):
        scored(["reward = lambda: 1", "import nowhere"], exchange())


DRAWS = """
import asyncio, random
everyone = asyncio.Barrier(8)
async def draw():
    import numpy
    await everyone.wait()
    return random.random() + numpy.random.rand()
async def reward():
    return random.random() + await draw() + await asyncio.create_task(draw())
"""


def test_async_calls_that_overlap_in_one_process_each_draw_from_their_own_seed():
    def expected(seed):
        python, numpy = random.Random(seed), np.random.RandomState(seed % 2**32)
        return python.random() + (python.random() + numpy.rand()) + (python.random() + numpy.rand())

    async def test():
        async with rewards_of(DRAWS) as rewards:
            return await score_all(rewards, [exchange(seed=seed) for seed in seeds])

    seeds = [2**63 + number for number in range(8)]
    assert asyncio.run(test()) == list(map(expected, seeds))
