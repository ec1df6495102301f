"""Finds this rank's part of a weight, and of its gradient, in Megatron-FSDP's flat buffers."""

from typing import Any

from torch import Tensor

from finetune_worker.distributed.tensor_shards import TensorShard, flat_range
from finetune_worker.strategies.megatron_fsdp import compat


class FlatBuffers:
    def __init__(self, engine: Any) -> None:
        self._buffer = engine.param_and_grad_buffer
        self._sharded = engine.data_parallel_sharding_strategy != "no_shard"

    def bucket_of(self, weight: Tensor) -> int:
        return self._buffer.param_to_param_group[weight]

    def is_in_fsdp_unit(self, weight: Tensor) -> bool:
        return self._group_of(weight).fsdp_unit_id is not None

    def weight_shards(self, name: str, weight: Tensor) -> list[TensorShard]:
        """Returns this rank's shards of a trainable weight's fp32 master, or of a frozen weight's only copy."""
        group = self._group_of(weight)
        buffer = group.main_weight_buffer or group.model_weight_buffer
        return (
            self._shards(name, weight, buffer)
            if buffer
            else list(flat_range(name, weight.shape, 0, weight.detach().view(-1)))
        )

    def gradient_shards(self, name: str, weight: Tensor) -> list[TensorShard]:
        """Returns this rank's shards of a weight's gradient. They match those of `weight_shards` one to one."""
        return self._shards(name, weight, self._group_of(weight).main_grad_buffer)

    def gradient_buffers(self) -> list[Tensor]:
        return [group.main_grad_buffer.data for group in self._buffer.parameter_groups if group.main_grad_buffer]

    def _group_of(self, weight: Tensor) -> Any:
        return self._buffer.parameter_groups[self.bucket_of(weight)]

    def _shards(self, name: str, weight: Tensor, buffer: Any) -> list[TensorShard]:
        item = buffer.param_idx[weight]
        start = compat.shard_start(buffer, item) if self._sharded else 0
        return list(flat_range(name, weight.shape, start, buffer.get_item(item, only_shard=self._sharded)))
