"""Builds rewards and agents in their real processes, without a rank around them."""

import asyncio
from contextlib import asynccontextmanager

import psutil

from finetune_api.spec import Spec
from finetune_worker.rollout.agent_processes import AgentProcesses
from finetune_worker.rollout.calls import AgentTask, Exchange
from finetune_worker.rollout.rewards import Rewards
from finetune_worker.rollout.user_code import UserCode
from tests.support.command import is_alive

WHERE = "rows.jsonl, line 3"

# Source for `meet(count)`, which returns once that many calls are inside it. It needs FOLDER.
MEET = """
import os, time, uuid
def meet(count):
    open(f"{FOLDER}/met-{uuid.uuid4()}", "w").close()
    while sum(name.startswith("met-") for name in os.listdir(FOLDER)) < count:
        time.sleep(0.02)
"""


def given(function):
    is_entrypoint = ":" in function and " " not in function
    return {"entrypoint" if is_entrypoint else "source": function}


def spec_of(grpo, concurrency, policy):
    job = {"model": {"name": "org/model"}, "data": {"train": [{"path": "rows.jsonl"}]}, "method": "grpo", "grpo": grpo}
    return Spec.model_validate(job | {"rollouts": {"concurrency": concurrency}, "failurePolicy": policy})


@asynccontextmanager
async def started(runner):
    try:
        await runner.start()
        yield runner
    finally:
        await runner.close()


def rewards_of(*functions, concurrency=64, folder=None, **policy):
    """The functions are named r0, r1 and so on."""
    grpo = {"rewards": [{"name": f"r{index}", **given(function)} for index, function in enumerate(functions)]}
    return started(Rewards(spec_of(grpo, concurrency, policy), UserCode(folder)))


def agents_of(function, concurrency=64, folder=None, **policy):
    return started(AgentProcesses(spec_of({"agent": given(function)}, concurrency, policy), UserCode(folder)))


def exchange(completion="", seed=0, prompt="Say something.", turns=None, ids=(1, 2), where=WHERE, **columns):
    before = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    messages = [*before, *(turns or [{"role": "assistant", "content": completion}])]
    raw = f"{completion}<|end|>"
    return Exchange(where, columns, prompt, completion, raw, list(ids), messages, len(before), seed, 3, 10)


async def score_all(rewards, exchanges, name="r0"):
    return [values[name] for values in await asyncio.gather(*map(rewards.score, exchanges))]


async def run_episode(agents, base_url="http://127.0.0.1:9/unused/v1", seed=0, generation=0, **columns):
    task = AgentTask(WHERE, columns, generation, seed, base_url, "key", "policy", 1)
    return await (await agents.seat()).run(task)


def processes_named(name):
    return [one for one in psutil.Process().children(recursive=True) if is_alive(one) and one.name() == name]


async def until(condition):
    async with asyncio.timeout(120):
        while not (value := condition()):
            await asyncio.sleep(0.01)
    return value
