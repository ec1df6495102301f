"""Rank 0's view of the rollout pods, which come and go. It gives each request a pod that has the request's version."""

import asyncio
import logging
import threading
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Coroutine
from concurrent.futures import Future
from contextlib import aclosing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from finetune_api.messages import MAX_MESSAGE_LENGTH, Outcome, RolloutServer
from finetune_api.terminal import printable
from finetune_worker.checkpoint.policy_versions import PolicyVersion, TrainerNote
from finetune_worker.inference.base import TokenRequest, Tokens, TokenSampler
from finetune_worker.inference.connection import SILENCE_SECONDS
from finetune_worker.inference.interruption import SamplerFailed
from finetune_worker.inference.pool import Balancer, SamplerPool
from finetune_worker.rollout.replica_link import ReplicaLink

log = logging.getLogger(__name__)

T = TypeVar("T")

_POLL_SECONDS = 0.1
# A wait is reported after the first of these, or after the second if a pod is at work on the version.
_QUIET_SECONDS, _LOADING_SECONDS = 1.0, 60.0
# A version that no pod has loaded after this many failures for each pod is taken for damaged.
_FAILED_LOADS_PER_POD = 8


@dataclass(frozen=True)
class _VersionSampler:
    generate: Callable[[TokenRequest], AsyncGenerator[Tokens, None]]


class ReplicaFleet:
    """It has a thread of its own, and any thread may call any method."""

    def __init__(
        self,
        note: TrainerNote,
        is_adapter: bool,
        servers: Callable[[], list[RolloutServer]],
        report_waiting: Callable[[Outcome | None], None],
        silence_seconds: float = SILENCE_SECONDS,
    ) -> None:
        self._writer, self._is_adapter, self._servers = note.writer, is_adapter, servers
        self._link_to = partial(
            ReplicaLink, api_key=note.api_key, is_adapter=is_adapter, silence_seconds=silence_seconds
        )
        self._report_waiting, self._balancer = report_waiting, Balancer()
        # These two are replaced and never changed, so that other threads can read them.
        self._links: dict[str, ReplicaLink] = {}
        self._wanted: tuple[PolicyVersion, ...] = ()
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._failed_loads: Counter[PolicyVersion] = Counter()
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self._pools: dict[int, SamplerPool] = {}
        # The requests under way, by the step of their version.
        self._requests: Counter[int] = Counter()
        self.waited_seconds = 0.0
        self._loop, self._closed = asyncio.new_event_loop(), asyncio.Event()
        threading.Thread(target=self._run, name="rollout-pods", daemon=True).start()
        self.submit(self._watch())

    def submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def offer(self, step: int, oldest_in_use: int) -> None:
        """Has every pod load a version that is now whole in the run folder."""
        kept = [version for version in self._wanted if self._is_adapter and version.step >= oldest_in_use]
        self._wanted = (*kept, PolicyVersion(self._writer, step))
        for link in self._links.values():
            self._loop.call_soon_threadsafe(link.has_news.set)

    def needs_files_of(self, step: int) -> bool:
        return PolicyVersion(self._writer, step) in (*self._wanted, *(link.loading for link in self._links.values()))

    def fail(self, error: Exception) -> None:
        """All requests raise this from now on."""
        self._error = self._error or error

    def sampler(self, step: int) -> TokenSampler:
        return _VersionSampler(partial(self._generate, step))

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closed.set)

    def _run(self) -> None:
        # The runner cancels the tasks that are left, which closes their connections.
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._closed.wait())

    async def _generate(self, step: int, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        name = PolicyVersion(self._writer, step).served_as(self._is_adapter)
        with self._lock:
            self._requests[step] += 1
            pool = self._pools.setdefault(step, SamplerPool(partial(self._members, step), self._balancer))
        try:
            async with aclosing(pool.generate(replace(request, model=name))) as pieces:
                async for piece in pieces:
                    yield piece
        finally:
            with self._lock:
                self._requests -= {step: 1}
                if not self._requests[step]:
                    del self._pools[step]

    def _members(self, step: int) -> dict[str, TokenSampler]:
        if self._error:
            raise self._error
        steps = [version.step for version in self._wanted]
        if self._is_adapter and step < max(steps, default=0) and step not in steps:
            raise SamplerFailed(f"A request is for the policy of step {step}, which the rollout pods do not keep.")
        return {name: link.sampler for name, link in self._links.items() if link.serves(step)}

    async def _watch(self) -> None:
        waited, reported, last = 0.0, None, time.monotonic()
        try:
            while True:
                self._follow_list()
                await asyncio.sleep(_POLL_SECONDS)
                passed, last = time.monotonic() - last, time.monotonic()
                step = self._unserved_step()
                waited = 0.0 if step is None else waited + passed
                self.waited_seconds += passed if step is not None else 0
                if reported != (reported := self._reason_to_wait(step, waited)):
                    self._report_waiting(reported)
        except Exception as error:
            self.fail(error)
        finally:
            for task in self._tasks.values():
                task.cancel()

    def _follow_list(self) -> None:
        try:
            listed = {server.name: server for server in self._servers()}
        except (OSError, ValueError):
            # The file is being replaced.
            return
        for name in self._links.keys() - listed.keys():
            log.info("The rollout pod %s has gone.", name)
            self._tasks.pop(name).cancel()
        links = {name: self._links.get(name) or self._link_to(server) for name, server in listed.items()}
        for name in links.keys() - self._links.keys():
            self._tasks[name] = asyncio.create_task(links[name].run(lambda: self._wanted, self._note_failed_load))
        self._links = links
        for task in self._tasks.values():
            if task.done():
                task.result()

    def _note_failed_load(self, version: PolicyVersion, problem: str) -> None:
        log.warning("The policy of step %d has not been loaded. %s", version.step, problem)
        self._failed_loads[version] += 1
        is_served = any(link.serves(version.step) for link in self._links.values())
        is_hopeless = self._failed_loads[version] >= _FAILED_LOADS_PER_POD * len(self._links)
        if is_hopeless and version in self._wanted and not is_served:
            self.fail(SamplerFailed(f"No rollout pod can load the policy of step {version.step}. {problem}"))

    def _unserved_step(self) -> int | None:
        with self._lock:
            steps = sorted(self._requests)
        return next((step for step in steps if not any(link.serves(step) for link in self._links.values())), None)

    def _reason_to_wait(self, step: int | None, waited: float) -> Outcome | None:
        links = self._links.values()
        working = [link.name for link in links if not link.problem]
        if step is None or waited < (_LOADING_SECONDS if working else _QUIET_SECONDS):
            return None
        if working:
            message = f"Waiting for {working[0]} to load the policy of step {step}."
        elif links:
            problems = " ".join(f"{link.name}: {link.problem}" for link in links)
            message = f"Waiting for a rollout pod that can sample. {problems}"
        else:
            message = "Waiting for a rollout pod, since none is ready."
        return Outcome(kind="Waiting", reason="WaitingForRollouts", message=printable(message)[:MAX_MESSAGE_LENGTH])
