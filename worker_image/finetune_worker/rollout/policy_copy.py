"""A whole copy of the policy on each rank, for rollouts. It shares the weights that the engine holds unsharded."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_worker.checkpoint.writer import assign_to_ranks, extent_of, split_into_chunks
from finetune_worker.common import heartbeat
from finetune_worker.compat.torch_private import foreach_copy_
from finetune_worker.distributed.tensor_shards import TensorShard, state_name
from finetune_worker.models import fused_layers
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.whole_model import dtype_to_run, whole_model
from finetune_worker.strategies.base import Setup, Strategy
from finetune_worker.strategies.probe import enable_fast_paths

_MESSAGE_ELEMENTS = 2**25


class PolicyCopy:
    """Every rank must call the same methods in the same order."""

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._setup = strategy, strategy.setup
        shared = shared_weights(strategy)
        self.model, self._weights = _whole_model(self._setup, shared)
        # Only this copy's own layers are fused, since making it must not change how the engine's model rounds.
        fused_layers.fuse_layers(self.model, self._setup.dtype)

        # These tensors train and are not shared, so each shard is broadcast by one of the ranks that hold it.
        shapes = {
            state_name("weight", name): shape
            for name, shape in self._setup.model_spec.trainable.items()
            if name not in shared
        }
        self._copied = set(shapes)
        extents = self._setup.group.control.all_gather([extent_of(shard) for shard in self._held()])
        self._messages = [
            (rank, message)
            for rank, indices in enumerate(assign_to_ranks(extents, shapes))
            for message in _in_messages({index: self._part(*extents[rank][index]) for index in indices})
        ]

    def refresh(self) -> None:
        """Brings the copy up to date with the engine's weights."""
        held, rank = self._held(), self._setup.group.rank
        for sender, parts in self._messages:
            sizes = [part.numel() for part in parts.values()]
            message = torch.empty(sum(sizes), dtype=self._setup.dtype, device=self._setup.group.device)
            pieces = [piece.view(part.shape) for piece, part in zip(message.split(sizes), parts.values(), strict=True)]
            if sender == rank:
                foreach_copy_(pieces, [held[index].view.detach().to(message.device) for index in parts])
            dist.broadcast(message, sender)
            foreach_copy_(list(parts.values()), pieces)
            heartbeat.beat()

    def trainable_weights(self) -> dict[str, Tensor]:
        """Returns the copy's own tensors of the weights that train, by their names in the model spec."""
        return {name: self._weights[name] for name in self._setup.model_spec.trainable}

    def initial_log_prob_model(self) -> LogProbModel:
        """The reference model, which keeps the engine's present weights. Only trainable ones take further memory."""
        self.refresh()
        trainable = self._setup.model_spec.trainable
        weights = {name: weight.clone() if name in trainable else weight for name, weight in self._weights.items()}
        log_prob_model = LogProbModel(_whole_model(self._setup, weights)[0])
        enable_fast_paths(log_prob_model, self._setup)
        log_prob_model.set_packing(self._strategy.packs)
        return log_prob_model.eval()

    def _held(self) -> list[TensorShard]:
        with self._strategy.live_state.reading() as state:
            return split_into_chunks([shard for shard in state if shard.name in self._copied])

    def _part(self, name: str, offsets: tuple[int, ...], shape: tuple[int, ...]) -> Tensor:
        spans = tuple(slice(start, start + size) for start, size in zip(offsets, shape, strict=True))
        return self._weights[name.partition("/")[2]][spans]


def shared_weights(strategy: Strategy) -> dict[str, Tensor]:
    """Returns the engine's own tensors that a `PolicyCopy` generates with."""
    whole = strategy.whole_weights()
    return {
        name: weight for name, weight in whole.items() if weight.dtype == dtype_to_run(weight, strategy.setup.dtype)
    }


def _whole_model(setup: Setup, shared: Mapping[str, Tensor]) -> tuple[Any, dict[str, Tensor]]:
    return whole_model(setup.model_spec, setup.dtype, setup.group.device, shared)


def _in_messages(parts: dict[int, Tensor]) -> Iterator[dict[int, Tensor]]:
    message: dict[int, Tensor] = {}
    size = 0
    for index, part in parts.items():
        if message and size + part.numel() > _MESSAGE_ELEMENTS:
            yield message
            message, size = {}, 0
        message[index] = part
        size += part.numel()
    if message:
        yield message
