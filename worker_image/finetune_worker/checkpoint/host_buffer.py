"""Host memory for copies of the training state, which a GPU fills and reads at the full speed of its link."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor

from finetune_worker.common import heartbeat


class HostBuffer:
    """Has a tensor of the shape of each given one. Keep it, since fresh memory is far slower to fill."""

    def __init__(self, like: Sequence[Tensor], dtype: torch.dtype = torch.float32) -> None:
        self._on_cuda = any(tensor.is_cuda for tensor in like)
        sizes = [tensor.numel() for tensor in like]
        memory = torch.empty(sum(sizes), dtype=dtype)
        # numpy has no bf16.
        memory.view(torch.uint8).numpy().fill(0)
        if self._on_cuda and memory.numel():
            # `pin_memory` would round the size up to a power of two.
            torch.cuda.check_error(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
            weakref.finalize(self, _unpin, memory)
        parts = memory.split(sizes) if sizes else []
        self.tensors = [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]

    def copy_from(self, sources: Sequence[Tensor]) -> None:
        self._copy(self.tensors, sources)

    def copy_to(self, destinations: Sequence[Tensor]) -> None:
        self._copy(destinations, self.tensors)

    def _copy(self, destinations: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source, non_blocking=True)
        if self._on_cuda:
            torch.cuda.synchronize()
        heartbeat.beat()


def _unpin(memory: Tensor) -> None:
    """CUDA would refuse to pin a later buffer that got the same addresses."""
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
