"""The built-in sampler as a rollout pod's engine."""

import asyncio
import gc
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from finetune_worker.checkpoint.policy_versions import VersionReader
from finetune_worker.compat import cpu_matmul
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.inference.loading import load_model
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.names import tensor_name
from finetune_worker.replica.base_model import BaseModel

T = TypeVar("T")

# The sampler has its GPU to itself, so its cache may take this share of what the weights leave.
_GPU_MEMORY_SHARE, _HOST_MEMORY_SHARE = 0.8, 0.25
_UNLIMITED = 2**31 - 1


class BuiltInEngine:
    sampler: BatchingSampler

    def __init__(self, model_spec: ModelSpec, device: torch.device) -> None:
        self._model_spec, self._device = model_spec, device
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._weights: dict[str, torch.Tensor] = {}
        self._passes = 0

    @classmethod
    async def start(cls, base: BaseModel, model_spec: ModelSpec, device: torch.device) -> "BuiltInEngine":
        engine = cls(model_spec, device)
        await engine._in_thread(lambda: engine._load(base))
        return engine

    async def load_adapter(self, name: str, version: VersionReader) -> None:
        await self._in_thread(lambda: self.sampler.add_weights(name, version.tensors(self._model_spec.trainable)))

    async def unload_adapter(self, name: str) -> None:
        self.sampler.remove_weights(name)

    async def reload_weights(self, version: VersionReader) -> None:
        def reload() -> None:
            # The version is read whole first, so that sampling goes on meanwhile, and damage changes nothing.
            tensors = version.tensors(self._model_spec.trainable)
            with self.sampler.updating(), torch.no_grad():
                for name, tensor in tensors.items():
                    self._weights[name].copy_(tensor)

        await self._in_thread(reload)

    async def progress(self) -> float:
        return self._passes

    def require_alive(self) -> None:
        """This sampler dies only with the process."""

    async def close(self) -> None:
        await self._in_thread(self._free)
        self._thread.shutdown()

    async def _in_thread(self, work: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(work))

    def _load(self, base: BaseModel) -> None:
        if on_gpu := self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        else:
            cpu_matmul.tune()
        with self._model_spec.files.staying_unchanged():
            model = load_model(self._model_spec, DTYPES[base.precision], self._device)
        self._weights = {tensor_name(name): weight for name, weight in model.named_parameters()}

        def count_pass(*_: object) -> None:
            self._passes += 1

        model.get_input_embeddings().register_forward_pre_hook(count_pass)
        share = _GPU_MEMORY_SHARE if on_gpu else _HOST_MEMORY_SHARE
        self.sampler = BatchingSampler(model, context_length=base.context_length or _UNLIMITED, memory_share=share)

    def _free(self) -> None:
        """The next model may need all the memory that this one has."""
        self.sampler.close()
        del self.sampler, self._model_spec
        self._weights = {}
        gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()
