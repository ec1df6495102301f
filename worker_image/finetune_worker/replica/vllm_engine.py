"""vLLM's own server as a rollout pod's engine. It gets each version as a folder in PEFT's or transformers' format."""

import asyncio
import json
import re
import secrets
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from finetune_worker.checkpoint.export import export_weights
from finetune_worker.checkpoint.policy_versions import VersionReader
from finetune_worker.inference.connection import UNIX_PREFIX
from finetune_worker.inference.interruption import SamplerFailed, SamplerLost
from finetune_worker.inference.remote import RemoteSampler
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.replica import vllm_settings
from finetune_worker.replica.base_model import BaseModel
from finetune_worker.replica.engine import SamplerBroken
from finetune_worker.replica.vllm_process import Launcher, VllmProcess
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from finetune_worker.storage.folder_store import FolderStore

_POLL_SECONDS = 0.2
_VERSIONS = "versions"
_TOKEN_COUNTS = re.compile(rb"^vllm:(?:prompt|generation)_tokens_total(?:\{.*\})? (\S+)$", re.MULTILINE)


class VllmEngine:
    def __init__(
        self, model_spec: ModelSpec, process: VllmProcess, sampler: RemoteSampler, folder: Path, on_gpu: bool
    ) -> None:
        self.sampler, self._model_spec, self._process, self._store = sampler, model_spec, process, FolderStore(folder)
        self._on_gpu, self._has_loaded = on_gpu, False

    @classmethod
    async def start(
        cls, base: BaseModel, model_spec: ModelSpec, launcher: Launcher, devices: Mapping[str, str], on_gpu: bool
    ) -> "VllmEngine":
        api_key, socket_file = secrets.token_urlsafe(32), launcher.folder / VllmProcess.SOCKET_FILE
        process = await launcher.start(
            vllm_settings.arguments(base, model_spec, socket_file),
            {**vllm_settings.variables(model_spec, api_key), **devices},
            vllm_settings.DEFAULT_VARIABLES,
        )
        sampler = RemoteSampler(f"{UNIX_PREFIX}{socket_file}", api_key, vllm_settings.SERVED_NAME)
        engine = cls(model_spec, process, sampler, launcher.folder, on_gpu)
        try:
            while not await engine._is_ready():
                process.require_running(is_starting=True)
                await asyncio.sleep(_POLL_SECONDS)
            await asyncio.to_thread(base.files.require_unchanged)
        except BaseException:
            process.stop()
            raise
        return engine

    async def load_adapter(self, name: str, version: VersionReader) -> None:
        # The files stay, since vLLM reads them again if it has had to evict the adapter.
        path = await self._export(name, version)
        async with self._loading("load the adapter"):
            await self._call("/v1/load_lora_adapter", {"lora_name": name, "lora_path": path})

    async def unload_adapter(self, name: str) -> None:
        await self._call("/v1/unload_lora_adapter", {"lora_name": name})
        await asyncio.to_thread(self._store.remove, f"{_VERSIONS}/{name}")

    async def reload_weights(self, version: VersionReader) -> None:
        path = await self._export("weights", version)
        async with self._loading("reload the weights"):
            await self._call("/pause?mode=keep&clear_cache=false", {})
            await self._call("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": path}})
            # Requests under way give up their cache too, and fill it again under the new weights.
            if not json.loads(await self._call("/reset_prefix_cache?reset_running_requests=true", {}))["success"]:
                raise SamplerFailed("It has kept the cache of the old ones.")
            await self._call("/resume", {})

    async def progress(self) -> float | None:
        try:
            counts = _TOKEN_COUNTS.findall(await self._call("/metrics"))
        except SamplerFailed:
            return 0.0
        # The user's flags may have turned the metrics off.
        return sum(map(float, counts)) if counts else None

    def require_alive(self) -> None:
        self._process.require_running()

    async def close(self) -> None:
        self._process.stop()
        await asyncio.to_thread(self._store.remove, _VERSIONS)

    @asynccontextmanager
    async def _loading(self, task: str) -> AsyncIterator[None]:
        """A healthy vLLM that fails at its first version will fail at any other, and in any pod."""
        try:
            yield
        except SamplerFailed as error:
            if self._has_loaded or isinstance(error, SamplerLost) or not await self._is_ready():
                raise SamplerBroken(f"vLLM has failed to {task}. {error}") from None
            raise InvalidRollouts(
                f"vLLM cannot {task}. {error} Try another rollouts.image, or set rollouts.engine: builtin."
            ) from None
        self._has_loaded = True

    async def _is_ready(self) -> bool:
        with suppress(SamplerFailed):
            await self._call("/health")
            return True
        return False

    async def _export(self, name: str, version: VersionReader) -> str:
        folder = f"{_VERSIONS}/{name}"
        await asyncio.to_thread(self._store.remove, folder)
        # On a CPU, vLLM keeps a packed copy of a tied output layer, which it renews only if the files name that layer.
        await asyncio.to_thread(
            export_weights, self._model_spec, version, self._store, folder, version.precision, not self._on_gpu
        )
        return self._store.uri(folder)

    async def _call(self, path: str, body: dict[str, Any] | None = None) -> bytes:
        async with self.sampler.connection.call(path, body) as reply:
            if reply.status != HTTPStatus.OK:
                raise SamplerFailed(f"{path} answered {reply.status}: {(await reply.problem()).rstrip('.')}.")
            return await reply.read()
