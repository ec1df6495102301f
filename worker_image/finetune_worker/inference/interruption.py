"""How a call to a sampler in another process can fail, and how a watcher ends calls that would wait for ever."""

import asyncio
from collections.abc import Awaitable
from typing import TypeVar

from finetune_worker.common.errors import JobError

T = TypeVar("T")


class SamplerFailed(JobError):
    """A sampler has failed at a request that it should have served. Another one may succeed."""

    kind = "Failed"


class SamplerLost(SamplerFailed):
    """The sampler has died or frozen during the call."""


class SamplerUnreachable(SamplerLost):
    """The request never got to the sampler, so it cannot be what has harmed it."""


class Interrupter:
    """Ends the waits that it runs, now and from then on, with an error. It belongs to one event loop."""

    def __init__(self) -> None:
        self._waits: set[asyncio.Timeout] = set()
        self._error: SamplerFailed | None = None

    def interrupt(self, error: SamplerFailed) -> None:
        self._error = error
        for wait in self._waits:
            if not wait.expired():
                wait.reschedule(0)

    async def run(self, work: Awaitable[T]) -> T:
        wait = asyncio.timeout(0 if self._error else None)
        try:
            async with wait:
                self._waits.add(wait)
                return await work
        except TimeoutError:
            if self._error and wait.expired():
                raise type(self._error)(*self._error.args) from None
            raise
        finally:
            self._waits.discard(wait)
