"""Runs a job's own agent beside rank 0, with one episode at a time in each process."""

import asyncio
import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from finetune_api.spec import Spec
from finetune_worker.rollout.calls import AgentSeat, AgentTask, EpisodeFailed
from finetune_worker.rollout.forking.launcher import Launcher
from finetune_worker.rollout.forking.memory_guard import MemoryGuard
from finetune_worker.rollout.forking.process import Message, Process
from finetune_worker.rollout.forking.usage import ProcessTable, free_memory
from finetune_worker.rollout.functions import AS_LOADED, CallFailed, require_moderate
from finetune_worker.rollout.user_code import UserCode

log = logging.getLogger(__name__)

# The agent's processes may take this share of the memory that is free when the attempt begins.
_MEMORY_SHARE = 0.5
# Killing takes milliseconds, unless a process is stuck in the kernel.
_KILL_SECONDS = 10


class AgentProcesses:
    def __init__(self, spec: Spec, code: UserCode) -> None:
        assert spec.agent
        self._launcher = Launcher("agent", [spec.agent], spec.failure_policy, code, without_loopback_proxy(os.environ))
        self._concurrency = spec.rollouts.concurrency
        self._idle: list[Process] = []
        self._clashes: set[str] = set()

    async def start(self) -> None:
        """Loads the agent, or raises InvalidAgent."""
        self._idle.append(first := await self._launcher.launch_first())
        (usage,) = ProcessTable().usage_below([first.supervisor_id])
        each, self._guard = self._launcher.memory_of_another(usage), MemoryGuard(usage.memory)
        fitting = 1 + int(_MEMORY_SHARE * free_memory() / each)
        if fitting < self._concurrency:
            words = "Only %d episodes run at once, not rollouts.concurrency (%d), since each takes %d MiB of memory."
            log.warning(words, fitting, self._concurrency, each >> 20)
        self._seats = asyncio.Semaphore(fitting)

    async def seat(self) -> AgentSeat:
        await self._seats.acquire()
        try:
            while self._idle:
                if (process := self._idle.pop()).is_alive:
                    return _Seat(self, process)
            return _Seat(self, await self._launcher.launch())
        except BaseException as error:
            self._seats.release()
            # The agent has been loaded before, so this may be bad luck, and costs only the episode.
            if isinstance(failure := error.__cause__, CallFailed):
                return _FailedSeat(EpisodeFailed(f"{failure} {AS_LOADED}", failure.traceback))
            raise

    async def close(self) -> None:
        await self._launcher.close()

    async def run(self, process: Process, task: AgentTask) -> float | None:
        is_reusable = False
        try:
            with self._guard.watching(process):
                value = (await process.request(self._request(task), None))["value"]
            require_moderate(value)
            is_reusable = not process.has_leaked and self._guard.has_room
        except CallFailed as failure:
            raise EpisodeFailed(str(failure), failure.traceback) from None
        finally:
            self._seats.release()
            if is_reusable:
                self._idle.append(process)
            else:
                await _end(process)
        return value

    def _request(self, task: AgentTask) -> Message:
        signature, endpoint = self._launcher.signatures[""], {"base_url": task.base_url, "api_key": task.api_key}
        ours = {**endpoint, "model": task.model, "generation": task.generation}
        for name in sorted({*ours, "client"} & task.columns.keys() & set(signature["names"]) - self._clashes):
            self._clashes.add(name)
            log.warning("The agent's argument %s is the row's column of that name. To get ours, rename it.", name)
        # An agent may pass its `**row` on, so that has only columns, unless it has no other way to reach the model.
        wants_all = signature["takes_all"] and not {"client", "base_url"} & set(signature["names"])
        wanted = {*ours, "client"} if wants_all else set(signature["names"])
        client = endpoint if "client" in wanted and "client" not in task.columns else None
        arguments = {name: value for name, value in ours.items() if name in wanted} | task.columns
        return {"name": "", "arguments": arguments, "seed": task.seed, "client": client}


@dataclass(frozen=True)
class _Seat:
    agents: AgentProcesses
    process: Process

    async def run(self, task: AgentTask) -> float | None:
        return await self.agents.run(self.process, task)


@dataclass(frozen=True)
class _FailedSeat:
    failure: EpisodeFailed

    async def run(self, task: AgentTask) -> float | None:
        raise self.failure


async def _end(process: Process) -> None:
    process.kill()
    with suppress(TimeoutError):
        await asyncio.wait_for(process.ended.wait(), _KILL_SECONDS)


def without_loopback_proxy(variables: Mapping[str, str]) -> dict[str, str]:
    """Returns the variables that keep any HTTP library from sending the episode's calls to a proxy."""
    hosts = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
    hosts = hosts if hosts.strip() == "*" else ",".join(filter(None, [hosts, "127.0.0.1"]))
    return {"no_proxy": hosts, "NO_PROXY": hosts}
