"""Rank 0's link to one rollout pod: it loads the wanted versions there, and knows whether the pod answers."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from http import HTTPStatus
from typing import Any

from finetune_api.messages import RolloutServer
from finetune_worker.checkpoint.policy_versions import PolicyVersion
from finetune_worker.inference.interruption import SamplerFailed, SamplerLost, SamplerUnreachable
from finetune_worker.inference.remote import RemoteSampler
from finetune_worker.rollout.vllm_limits import InvalidRollouts

_CHECK_SECONDS = 0.5


class ReplicaLink:
    """`run` belongs to one event loop. Any thread may read the attributes, which are replaced and never changed."""

    def __init__(self, server: RolloutServer, api_key: str, is_adapter: bool, silence_seconds: float) -> None:
        self.name, self._is_adapter = server.name, is_adapter
        self.sampler = RemoteSampler(server.address, api_key, silence_seconds=silence_seconds)
        self.loaded: frozenset[PolicyVersion] = frozenset()
        self.loading: PolicyVersion | None = None
        self.answers = True
        # This says why the last call has failed, until one succeeds.
        self.problem: str | None = None
        self.has_news = asyncio.Event()

    def serves(self, step: int) -> bool:
        steps = [version.step for version in self.loaded]
        return self.answers and (step in steps if self._is_adapter else max(steps, default=-1) >= step)

    async def run(
        self, wanted: Callable[[], Sequence[PolicyVersion]], on_failed_load: Callable[[PolicyVersion, str], None]
    ) -> None:
        """Keeps the pod up to date until it is cancelled. It raises if the pod can never load a version."""
        while True:
            self.has_news.clear()
            missing = next((version for version in wanted() if version not in self.loaded), None)
            try:
                if missing and self.answers:
                    if await self._load(missing):
                        continue
                elif self._is_adapter and self.answers and (needless := self.loaded - set(wanted())):
                    await self._unload(min(needless))
                    continue
                else:
                    await self._call("/health")
                    self.answers, self.problem = True, None
            except SamplerFailed as error:
                if self.loading and not isinstance(error, SamplerUnreachable):
                    on_failed_load(self.loading, f"{self.name}: {error}")
                self.answers, self.problem = self.answers and not isinstance(error, SamplerLost), str(error)
            finally:
                self.loading = None
            with suppress(TimeoutError):
                await asyncio.wait_for(self.has_news.wait(), _CHECK_SECONDS)

    async def _load(self, version: PolicyVersion) -> bool:
        self.loading = version
        if self._is_adapter:
            body: dict[str, Any] = {"lora_name": version.served_as(is_adapter=True), "lora_path": version.folder}
        else:
            body = {"method": "reload_weights", "kwargs": {"weights_path": version.folder}}
        if has_loaded := await self._call("/v1/load_lora_adapter" if self._is_adapter else "/collective_rpc", body):
            self.loaded, self.problem = (self.loaded if self._is_adapter else frozenset()) | {version}, None
        return has_loaded

    async def _unload(self, version: PolicyVersion) -> None:
        self.loaded -= {version}
        await self._call("/v1/unload_lora_adapter", {"lora_name": version.served_as(is_adapter=True)})

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> bool:
        """Returns False if the pod is itself waiting for something, such as the storage or the Hub."""
        async with self.sampler.connection.call(path, body) as reply:
            message = await reply.problem()
        if reply.status == HTTPStatus.UNPROCESSABLE_ENTITY:
            raise InvalidRollouts(message)
        if reply.status == HTTPStatus.SERVICE_UNAVAILABLE:
            self.problem = message
        elif reply.status != HTTPStatus.OK:
            raise SamplerFailed(message)
        return reply.status == HTTPStatus.OK
