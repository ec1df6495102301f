"""Takes the training state off a GPU while a sampler has its turn there, and brings it back."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor, UntypedStorage

from finetune_worker.checkpoint.host_buffer import HostBuffer
from finetune_worker.common import heartbeat
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.rollout.policy_copy import shared_weights
from finetune_worker.strategies.base import Strategy

# Each storage, with a flat tensor that spans it.
Storages = dict[UntypedStorage, Tensor]


class Offload:
    """Moves the moments and the master weights that the sampler does not share, and frees the gradient buffers.

    It shrinks their storages to nothing and grows them again, so every view that an engine holds stays valid.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, setup = strategy, strategy.setup
        self._is_enabled = setup.group.device.type == "cuda" and setup.offloads_for_sampler
        self._buffer: HostBuffer | None = None

    @contextmanager
    def to_host(self) -> Iterator[None]:
        """Use it between steps, and run nothing through the engine inside. It has no collectives.

        Other threads may save the state meanwhile, through `Strategy.live_state`.
        """
        if not self._is_enabled or not self._strategy.live_state.is_in_engine:
            yield
            return
        state = self._strategy.state()
        shared = _on_gpu(shared_weights(self._strategy).values())
        moved = {
            storage: flat for storage, flat in _on_gpu(each.view for each in state).items() if storage not in shared
        }
        gradients = _on_gpu(self._strategy.gradient_buffers())
        self._move_out(state, moved, gradients)
        try:
            yield
        except BaseException:
            # The traceback may hold the sampler's cache. The last step can be saved from the host all the same.
            with suppress(torch.OutOfMemoryError):
                self._bring_back(moved, gradients)
            raise
        with heartbeat.during("bringing the optimizer's state back to the GPU"):
            self._bring_back(moved, gradients)

    def _move_out(self, state: list[TensorShard], moved: Storages, gradients: Storages) -> None:
        # Engines have streams of their own, which may still be using the memory.
        torch.cuda.synchronize()
        self._buffer = self._buffer or HostBuffer(list(moved.values()))
        self._buffer.copy_from(list(moved.values()))
        copies = dict(zip(moved, self._buffer.tensors, strict=True))
        self._strategy.live_state.switch_to([_in_copy(shard, copies) for shard in state])
        for storage in moved | gradients:
            storage.resize_(0)
        torch.cuda.empty_cache()

    def _bring_back(self, moved: Storages, gradients: Storages) -> None:
        assert self._buffer
        # State that was cut from the sampler's large free blocks would keep all of them from being released.
        torch.cuda.empty_cache()
        for storage, flat in (moved | gradients).items():
            storage.resize_(flat.nbytes)
        for flat in gradients.values():
            flat.zero_()
        self._buffer.copy_to(list(moved.values()))
        # An engine's own streams must find the gradients zeroed, also where nothing was copied.
        torch.cuda.synchronize()
        self._strategy.live_state.switch_to(None)


def _on_gpu(tensors: Iterable[Tensor]) -> Storages:
    found = {tensor.untyped_storage(): tensor for tensor in tensors if tensor.is_cuda and tensor.numel()}
    return {
        storage: tensor.detach().as_strided([storage.nbytes() // tensor.itemsize], [1], 0)
        for storage, tensor in found.items()
    }


def _in_copy(shard: TensorShard, copies: Storages) -> TensorShard:
    """Returns the same shard within the copy of its storage, if that has one."""
    view = shard.view
    if (copy := copies.get(view.untyped_storage())) is None:
        return shard
    start = copy.storage_offset() + view.storage_offset()
    return TensorShard(shard.name, shard.offsets, copy.as_strided(view.shape, view.stride(), start))
