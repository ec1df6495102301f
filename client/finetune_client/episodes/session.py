"""Keeps a script connected to whichever attempt its job is at, from a thread of its own."""

import asyncio
import concurrent.futures
import math
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from finetune_api import episode_leases as leases
from finetune_client import following
from finetune_client.backend import Backend, StoredJob
from finetune_client.episodes.connection import connected
from finetune_client.episodes.gateway import Gateway
from finetune_client.episodes.lease_table import Held, LeaseTable, Want
from finetune_client.errors import ConnectionLost, JobFailed, StorageError
from finetune_worker.common.sockets import raise_open_file_limit

T = TypeVar("T")

_POLL_SECONDS, _RETRY_SECONDS = 0.1, 0.5
# A status names a dead attempt's port for a moment, so only trouble that lasts this long is worth a line.
_PATIENCE_SECONDS = 15
# Each call under way takes two file descriptors. macOS may refuse a process more than these.
_OPEN_FILES = 10_240
# Once the user's loop has ended, an episode goes back when it has not called the model for this long.
_IDLE_SECONDS = 3


class Session:
    def __init__(self, backend: Backend, job: StoredJob) -> None:
        self._backend, self.job, self.display = backend, job, backend.display
        self.table = LeaseTable()
        self.gateway = Gateway(self.table)
        # The user's loop raises this, if it ends for any reason but the job's success.
        self.error: BaseException | None = None
        self.has_job_ended = self._is_over = False
        self._loop, self._lock = asyncio.new_event_loop(), threading.Lock()
        self._asked: set[concurrent.futures.Future[Any]] = set()
        self._said = ""
        raise_open_file_limit(_OPEN_FILES)
        threading.Thread(target=self._run, name=f"episodes of {job.name}", daemon=True).start()
        threading.Thread(target=self._follow, name=f"status of {job.name}", daemon=True).start()

    async def ask(self, work: Coroutine[Any, Any, T], otherwise: T) -> T:
        """Runs `work` in the session's loop. `otherwise` is the result once the session is over."""
        with self._lock:
            if self._is_over:
                work.close()
                return otherwise
            self._asked.add(future := asyncio.run_coroutine_threadsafe(work, self._loop))
        future.add_done_callback(self._asked.discard)
        return await asyncio.wrap_future(future)

    async def take(self) -> Held | None:
        """Waits for an episode. One that arrives just as the caller is cancelled goes back."""
        want: Want = concurrent.futures.Future()
        with self._lock:
            if self._is_over:
                return None
            self.soon(self.table.add_want, want)
        try:
            return await asyncio.wrap_future(want)
        except asyncio.CancelledError:
            if not want.cancel() and (held := want.result()):
                self.soon(self.table.give_back, held.lease.episode)
            raise

    def soon(self, function: Callable[..., object], *arguments: object) -> None:
        """Calls a function in the session's loop, if that still runs. It takes no lock, so finalizers may use it."""
        with suppress(RuntimeError):
            self._loop.call_soon_threadsafe(function, *arguments)

    def note_dropped(self, episode: str) -> None:
        """A task is dropped along with a loop that is left, and the delay lets that come to light first."""
        if episode in self.table.held:
            self.soon(self._loop.call_later, _RETRY_SECONDS, self._fail_dropped, episode)

    def _fail_dropped(self, episode: str) -> None:
        """If the episode were merely given back, an agent that always raises on it would get it again for ever."""
        if not self.table.is_leaving and (held := self.table.held.get(episode)):
            self.display.line(f"{held.lease.where}: the script has dropped a task without finishing it.", "yellow")
            failure = "dropped its task without calling finish() or fail(), as when it raises in an asyncio task"
            self.table.fail_and_forget(leases.Finish(episode=episode, failure=failure))

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._main())

    async def _main(self) -> None:
        connector = asyncio.create_task(self._stay_connected())
        try:
            async with self.gateway.serving():
                while not self.table.is_leaving or self.table.held:
                    await asyncio.sleep(_POLL_SECONDS)
                    if connector.done():
                        self._end(connector.exception())
                    if self.table.is_leaving:
                        self.table.give_back_idle(_IDLE_SECONDS)
        except Exception as error:
            self._end(error)
        with self._lock:
            self._is_over = True
        connector.cancel()
        # What was asked just before still has to be answered.
        await asyncio.sleep(0)
        while self._asked:
            await asyncio.sleep(_POLL_SECONDS)

    async def _stay_connected(self) -> None:
        failing_since = math.inf
        while True:
            job = self.job
            if not (port := job.status.episode_port) or job.status.phase == "Suspended":
                failing_since = math.inf
                if job.status.message and not job.is_finished:
                    self.say(f"Waiting for {job.name}, which is {job.status.phase}. {job.status.message}")
                await asyncio.sleep(_POLL_SECONDS)
                continue
            try:
                async with connected(self._backend, job, port) as socket:
                    failing_since = math.inf
                    self.say(f"Connected to attempt {job.status.attempt} of {job.name}.")
                    await self.table.serve(socket)
            except (ConnectionLost, StorageError) as error:
                failing_since = min(failing_since, time.monotonic())
                if time.monotonic() - failing_since > _PATIENCE_SECONDS:
                    self.say(f"The job {job.name} cannot be reached. {error} Trying again.", "yellow")
            await asyncio.sleep(_RETRY_SECONDS)

    def _follow(self) -> None:
        try:
            for self.job in following.versions(self._backend, self.job):  # noqa: B020
                if self.job.is_finished:
                    break
                if self._is_over:
                    # The script has left, which says nothing about how the job ends.
                    return
            has_failed = self.job.status.phase == "Failed"
            self.soon(self._end, JobFailed(self.job.name, self.job.status) if has_failed else None)
        except Exception as error:
            self.soon(self._end, error)

    def _end(self, error: BaseException | None) -> None:
        if not self.has_job_ended:
            self.error, self.has_job_ended = error, True
            self.table.close()

    def say(self, text: str, style: str | None = None) -> None:
        """Shows a line, unless it repeats the one before."""
        if text != self._said:
            self._said = text
            self.display.line(text, style)
