"""Tells a sampler that hangs or is broken from one that is slow, or that has failed at a single request."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing
from time import monotonic

from finetune_worker.common.errors import first_line
from finetune_worker.inference.base import RequestRefused, TokenRequest, Tokens, complete
from finetune_worker.replica.engine import Engine, SamplerBroken

_PROBE = TokenRequest([0], max_tokens=1, seed=0)


class WatchedSampler:
    """A TokenSampler that passes requests on to an engine. It belongs to one event loop."""

    def __init__(self, engine: Engine, hang_seconds: float) -> None:
        self._engine, self._hang_seconds = engine, hang_seconds
        self._requests, self._has_failed = 0, False
        self._progress: float | None = None
        self._moved_at = monotonic()

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        self._requests += 1
        try:
            async with aclosing(self._engine.sampler.generate(request)) as pieces:
                async for piece in pieces:
                    self._moved_at = monotonic()
                    yield piece
        except RequestRefused:
            raise
        except Exception:
            self._has_failed = True
            raise
        finally:
            self._requests -= 1

    async def check(self, is_loading: bool) -> None:
        """Raises SamplerBroken if the pod should be replaced. A sampler may stand still while it is loading weights."""
        self._engine.require_alive()
        if is_loading or not self._requests:
            self._moved_at = monotonic()
        if self._has_failed and not is_loading:
            await self._probe()
        elif monotonic() - self._moved_at > self._hang_seconds / 4:
            await self._require_progress()

    async def _require_progress(self) -> None:
        progress = await self._engine.progress()
        if progress is None or progress != self._progress:
            self._progress, self._moved_at = progress, monotonic()
        elif monotonic() - self._moved_at > self._hang_seconds:
            raise SamplerBroken(
                f"The sampler made no token for {self._hang_seconds:g} s. If it is merely slow, raise "
                "failurePolicy.hangTimeoutSeconds."
            )

    async def _probe(self) -> None:
        """After an error such as one of CUDA's, every later request fails too."""
        self._has_failed = False
        try:
            await asyncio.wait_for(complete(self._engine.sampler, _PROBE), self._hang_seconds)
        except Exception as error:
            self._engine.require_alive()
            raise SamplerBroken(f"The sampler fails at every request: {first_line(error)}") from None
