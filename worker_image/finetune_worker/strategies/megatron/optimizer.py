"""Steps Megatron's distributed optimizer with our gradient clipping, and presents its state as tensor shards."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from finetune_worker.compat.torch_private import foreach_mul_
from finetune_worker.distributed.tensor_shards import STATE_KINDS, TensorShard, state_name
from finetune_worker.optim.adamw import init_moments, squared_norm, sum_over_ranks, torch_adamw, unscale_and_clip_factor
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.megatron import compat
from finetune_worker.strategies.megatron.placement import ParallelMode, Placement, Placements


@dataclass(frozen=True)
class _ParameterRange:
    """The range of a flattened parameter's elements that this rank updates."""

    placement: Placement
    first: int
    # This is a view of the model's own parameter, in the dtype of the forward and backward passes.
    model_weight: Tensor
    gradient: Tensor
    # The state holds the fp32 master weights, their moments and Adam's count of updates.
    state: dict[str, Tensor]
    # False if another rank has the same gradient and counts it in the gradient norm.
    counts_in_norm: bool

    def shards(self, kind: str) -> Iterator[TensorShard]:
        return self.placement.shards(self.state[kind], self.first)


class DistributedAdamW:
    def __init__(self, model: DistributedDataParallel, placements: Placements, setup: Setup) -> None:
        """Builds the optimizer, and loads the initial values of the trainable parameters."""
        self._model, self._setup = model, setup
        self._distributed = _distributed_optimizer(model, placements, setup)
        self._ranges = [
            self._owned_range(weight, placements[weight]) for weight in self._distributed.model_param_gbuf_map
        ]
        # The values go into the master weights, and from there into the model. The other direction would round them.
        for owned in self._ranges:
            for shard in owned.shards("weight"):
                setup.model_spec.fill(shard)
        self.restored(0)

    def _owned_range(self, weight: Tensor, placement: Placement) -> _ParameterRange:
        span = compat.owned_range(self._distributed, weight)
        group, index = self._distributed.model_param_group_index_map[weight]
        adam = self._distributed.optimizer
        master = adam.param_groups[group]["params"][index]
        if isinstance(adam, HybridDeviceOptimizer):
            master, (adam,) = adam.param_to_inner_param[master], adam.cpu_optimizers
        init_moments(adam, master)
        model_weight, gradient = (
            whole.view(-1)[span]
            for whole in (weight.data, weight.main_grad)  # type: ignore[attr-defined]
        )
        is_replica = placement.mode is ParallelMode.REPLICATED and self._model.tp_group.rank() > 0
        # Megatron marks the last pipeline stage's copy of a tied embedding.
        counts_in_norm = not is_replica and not getattr(weight, "shared", False)
        return _ParameterRange(
            placement, span.start, model_weight, gradient, {"weight": master.data, **adam.state[master]}, counts_in_norm
        )

    def gradient_squares(self) -> Tensor:
        counted = (owned.gradient for owned in self._ranges if owned.counts_in_norm)
        return squared_norm(counted, self._setup.group.device)

    def update(self, learning_rate: float, loss_scale: float, summed_squares: float | None = None) -> float:
        """Implements `Strategy.update`. Megatron's own step would keep a loss scale that no other engine can load."""
        if summed_squares is None:
            summed_squares = sum_over_ranks(self.gradient_squares())
        norm = math.sqrt(summed_squares) / loss_scale
        if math.isfinite(norm):
            factor = unscale_and_clip_factor(norm, self._setup.spec.training.max_grad_norm, loss_scale)
            if factor != 1 and self._ranges:
                foreach_mul_([owned.gradient for owned in self._ranges], factor)
            for group in self._distributed.optimizer.param_groups:
                group["lr"] = learning_rate
            self._distributed.prepare_grads()
            self._distributed.step_with_ready_grads()
        self._model.zero_grad_buffer()
        return norm

    def state(self) -> list[TensorShard]:
        return [
            TensorShard(state_name(kind, shard.name), shard.offsets, shard.view)
            for owned in self._ranges
            for kind in STATE_KINDS
            for shard in owned.shards(kind)
        ]

    def restored(self, updates: int) -> None:
        for owned in self._ranges:
            owned.state["step"].fill_(updates)
        self.copy_master_to_model()

    def copy_master_to_model(self) -> None:
        for owned in self._ranges:
            owned.model_weight.copy_(owned.state["weight"])
        self._model.start_param_sync(force_sync=True)


@torch.no_grad()
def _distributed_optimizer(
    model: DistributedDataParallel, placements: Placements, setup: Setup
) -> DistributedOptimizer:
    """Builds the optimizer without Megatron's factory, whose Adam from Transformer Engine or Apex has another state."""
    training, offloads = setup.spec.training, setup.spec.strategy.offload == "optimizer"
    # The number of dimensions decides weight decay, and a parameter has as many as its transformers tensor.
    weights_and_shapes = [(weight, placements[weight].shape) for weight in model.params_with_grad]
    optimizer = DistributedOptimizer(
        torch_adamw(weights_and_shapes, training),
        compat.optimizer_config(offloads),
        grad_scaler=None,
        init_state_fn=None,
        model_chunks=[model],
        # Each buffer is sharded over its own group of ranks.
        per_model_buffers=dict(enumerate([model.buffers, model.expert_parallel_buffers])),
        data_parallel_group=model.dp_group,
        data_parallel_group_gloo=None,
        data_parallel_group_idx=0,
        distributed_optimizer_instance_id=0,
    )
    if offloads:
        compat.offload_to_cpu(optimizer)
    return optimizer
