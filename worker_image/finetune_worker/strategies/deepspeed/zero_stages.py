"""Finds the weights under each ZeRO stage. Stages 1 and 2 replicate the model, and stage 3 partitions it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.distributed.tensor_shards import TensorShard, flat_range
from finetune_worker.models.model_spec import allocate, decoder_layers, shared_parameters
from finetune_worker.models.names import tensor_name
from finetune_worker.models.saved_views import weights_by_reference
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.deepspeed import compat
from finetune_worker.strategies.deepspeed.compat import deepspeed


@dataclass(frozen=True)
class Fragment:
    """This rank's part of a weight: the weight's elements from `start` on lie at `span` of a flat fp32 partition."""

    start: int
    partition: Tensor
    span: slice


class ZeroStage(ABC):
    """The operations that differ between ZeRO stages."""

    @abstractmethod
    def materialise(self, model: Any, setup: Setup, config: dict[str, Any]) -> None:
        """Allocates storage for a meta model, and loads its frozen weights."""

    @abstractmethod
    def partitions(self, zero_optimizer: Any) -> list[Tensor]:
        """Returns this rank's flat partitions of the fp32 master weights, which DeepSpeed hands to AdamW."""

    @abstractmethod
    def fragment(self, zero_optimizer: Any, weight: Any) -> Fragment | None:
        """Returns this rank's fragment of a trainable weight, or None if other ranks hold all of the weight."""

    @abstractmethod
    def copy_master_to_model(self, zero_optimizer: Any) -> None:
        """Copies the master weights into the model, so that the next forward pass uses their current values."""

    def gradient_buffers(self, zero_optimizer: Any) -> list[Tensor]:
        """Returns the gradient memory that outlives a step. Stages 1 and 2 free theirs."""
        return []

    def forward_pass(self) -> AbstractContextManager[None]:
        """Returns the context in which the forward pass of a training micro-batch must run."""
        return nullcontext()


class ZeroStage1And2(ZeroStage):
    """Every rank holds the whole model, and a partition of the master weights and the moments."""

    def materialise(self, model: Any, setup: Setup, config: dict[str, Any]) -> None:
        allocate(model, setup.group.device)
        for name, weight in model.named_parameters():
            if not weight.requires_grad:
                setup.model_spec.fill(TensorShard.whole(tensor_name(name), weight.detach()))

    def partitions(self, zero_optimizer: Any) -> list[Tensor]:
        return zero_optimizer.single_partition_of_fp32_groups

    def fragment(self, zero_optimizer: Any, weight: Any) -> Fragment | None:
        if (mapping := compat.fragment_mapping(weight)) is None:
            return None
        address = mapping.hp_fragment_address
        partition = self.partitions(zero_optimizer)[mapping.param_group_index]
        return Fragment(
            mapping.lp_fragment_address.start, partition, slice(address.start, address.start + address.numel)
        )

    def copy_master_to_model(self, zero_optimizer: Any) -> None:
        zero_optimizer.update_lp_params()


class ZeroStage3(ZeroStage):
    """Every rank holds a partition of each weight, and gathers a layer's weights only while the layer runs."""

    def materialise(self, model: Any, setup: Setup, config: dict[str, Any]) -> None:
        # DeepSpeed would reduce a shared weight's gradient after the first layer that uses it, and miss the others.
        if any(weight.requires_grad for weight in shared_parameters(decoder_layers(model))):
            raise InvalidStrategy(
                "strategy.deepspeed.stage 3 cannot train weights that several layers share, as they do in this model. "
                "Use stage 2, or another engine, such as fsdp."
            )
        # The module is empty, because the weights are partitioned one at a time below.
        zero_init = deepspeed.zero.Init(module=torch.nn.Module(), config_dict_or_path=config, dtype=setup.dtype)
        for name, weight in model.named_parameters():
            empty = torch.empty_like(weight, device=setup.group.device)
            torch.utils.swap_tensors(weight, torch.nn.Parameter(empty, weight.requires_grad))
            compat.partition_without_broadcast(zero_init, weight)
            if not weight.requires_grad:
                start, count = _partition_range(weight)
                for shard in flat_range(tensor_name(name), weight.ds_shape, start, weight.ds_tensor[:count]):
                    setup.model_spec.fill(shard)
            heartbeat.beat()
        model.to(setup.group.device)
        _make_layers_leaf_modules(model)

    def partitions(self, zero_optimizer: Any) -> list[Tensor]:
        return zero_optimizer.fp32_partitioned_groups_flat

    def fragment(self, zero_optimizer: Any, weight: Any) -> Fragment | None:
        start, count = _partition_range(weight)
        index, offset, _ = zero_optimizer.grad_position[zero_optimizer.get_param_id(weight)]
        return Fragment(start, self.partitions(zero_optimizer)[index], slice(offset, offset + count)) if count else None

    def copy_master_to_model(self, zero_optimizer: Any) -> None:
        # Any weight that is still gathered has the old values, and must be released.
        zero_optimizer.empty_partition_cache()
        for index in range(len(self.partitions(zero_optimizer))):
            compat.copy_master_partition_to_model(zero_optimizer, index)

    def gradient_buffers(self, zero_optimizer: Any) -> list[Tensor]:
        buckets = (bucket.buffer for bucket in zero_optimizer.ipg_buckets.values() if bucket.buffer is not None)
        return [*zero_optimizer.grad_partitions_flat_buffers.values(), *buckets]

    def forward_pass(self) -> AbstractContextManager[None]:
        # DeepSpeed does this for linear layers only. Experts are used through views, and are most of their model.
        return weights_by_reference()


def _partition_range(weight: Any) -> tuple[int, int]:
    """Returns the start and the length of this rank's partition of a weight, without its padding."""
    size = weight.partition_numel()
    start = torch.distributed.get_rank() * size
    return start, max(0, min(size, weight.ds_numel - start))


def _make_layers_leaf_modules(model: Any) -> None:
    """Makes DeepSpeed gather each of the language model's layers as a whole.

    If it gathered module by module, the ranks would disagree on which experts to gather. It would also miss the
    weights that LoRA reads without calling their module.

    An encoder's layers have neither, and must not be leaves. LLaVA reads a layer's output through a hook, past the
    place where DeepSpeed would reduce a leaf's gradients.
    """
    layers = decoder_layers(model)
    deepspeed.utils.set_z3_leaf_modules(model, list({type(layer) for layer in layers}), raise_if_not_found=False)
    for layer in layers:
        layer.register_forward_pre_hook(_require_input_gradient)


def _require_input_gradient(_layer: torch.nn.Module, inputs: tuple[Tensor, ...]) -> None:
    """Makes a layer's input require a gradient, even if every weight before the layer is frozen.

    DeepSpeed reduces a leaf module's gradients once the gradient of its input is ready. If the input had none, it
    would reduce them too early.
    """
    inputs[0].requires_grad_()
