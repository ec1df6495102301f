"""Adds LoRA to Megatron's parallel layers, with the same weights that PEFT gives the transformers model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.moe.moe_layer import MoELayer
from peft.tuners.lora import LoraLayer
from torch import Tensor
from torch.nn import Module, Parameter
from torch.nn.functional import dropout, linear

from finetune_worker.models.grouped_products import grouped_lora
from finetune_worker.models.names import tensor_name
from finetune_worker.strategies.megatron.pipeline_stage import PipelineStage
from finetune_worker.strategies.megatron.placement import Block, ParallelMode, Placement, Placements

# Megatron's linear layers return their result, and a bias that is still to be added.
LayerOutput = tuple[Tensor, Tensor | None]


@dataclass(frozen=True)
class AdapterSpec:
    """The names of one LoRA adapter's A and B tensors, and the adapter's settings."""

    a: str
    b: str
    rank: int
    scale: float
    dropout: float


def attach(pipeline_stage: PipelineStage, base: Placements, meta_model: Any) -> Placements:
    """Adds an adapter wherever PEFT put one in the meta model. Returns the placements of the new parameters."""
    specs = _specs_by_tensor(meta_model)
    added: Placements = {}

    def adapt(owner: Module, kind: type["_Adapter"], *names: str) -> None:
        if chosen := {name: specs[name] for name in names if name in specs}:
            adapter = kind(owner, base, chosen)
            added.update(adapter.placements)
            owner.add_module(f"adapter_{len(added)}", adapter)

    for layer in pipeline_stage.decoder.layers:
        name, attention, mlp = f"model.layers.{layer.layer_number - 1}", layer.self_attention, layer.mlp
        adapt(attention.linear_qkv, _ColumnParallelAdapter, *(f"{name}.self_attn.{kind}_proj.weight" for kind in "qkv"))
        adapt(attention.linear_proj, _RowParallelAdapter, f"{name}.self_attn.o_proj.weight")
        if isinstance(mlp, MoELayer):
            adapt(mlp.experts.linear_fc1, _ExpertAdapter, f"{name}.mlp.experts.gate_up_proj")
            adapt(mlp.experts.linear_fc2, _ExpertAdapter, f"{name}.mlp.experts.down_proj")
        else:
            adapt(mlp.linear_fc1, _ColumnParallelAdapter, f"{name}.mlp.gate_proj.weight", f"{name}.mlp.up_proj.weight")
            adapt(mlp.linear_fc2, _RowParallelAdapter, f"{name}.mlp.down_proj.weight")
    return added


def _specs_by_tensor(meta_model: Any) -> dict[str, AdapterSpec]:
    return {
        tensor_name(f"{name}.{getattr(module, 'parameter_name', 'weight')}"): AdapterSpec(
            a=f"{name}.lora_A.weight",
            b=f"{name}.lora_B.weight",
            rank=module.r["default"],
            scale=module.scaling["default"],
            dropout=getattr(module.lora_dropout["default"], "p", 0.0),
        )
        for name, module in meta_model.named_modules()
        if isinstance(module, LoraLayer)
    }


class _Adapter(Module):
    """The base class of an adapter that adds its update to a Megatron layer's output, in a forward hook."""

    def __init__(self, owner: Any, base: Placements, specs: dict[str, AdapterSpec]) -> None:
        super().__init__()
        self.placements: Placements = {}
        self._specs = list(specs.values())
        self._rank = max(spec.rank for spec in self._specs)
        self._build(owner, base, specs)

    def _build(self, owner: Any, base: Placements, specs: dict[str, AdapterSpec]) -> None:
        """Creates the adapter's parameters, and hooks it into the owner's forward pass."""
        raise NotImplementedError

    def _parameter(
        self, like: Tensor, shape: tuple[int, int], mode: ParallelMode, blocks: Sequence[Block]
    ) -> Parameter:
        parameter = Parameter(like.new_zeros(shape))
        self.placements[parameter] = Placement(shape, mode, blocks)
        return parameter

    def _project_down(self, inputs: Tensor, a: Tensor, index: int = 0) -> Tensor:
        spec = self._specs[index]
        return linear(dropout(inputs, spec.dropout, self.training), a) * spec.scale


class _AddProduct(torch.autograd.Function):
    """Accumulates an adapter's product into a layer's output, which nothing else has read or saved."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, low_rank: Tensor, b: Tensor) -> Tensor:
        ctx.save_for_backward(low_rank, b)
        # Megatron's layers may return a view that was made inside a Function, which autograd allows nobody to change.
        total = output.data
        total.view(-1, len(b)).addmm_(low_rank.flatten(0, 1), b.T)
        return total

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        low_rank, b = ctx.saved_tensors
        return grad_output, grad_output @ b, grad_output.flatten(0, 1).T @ low_rank.flatten(0, 1)


class _ColumnParallelAdapter(_Adapter):
    """Adapts a ColumnParallelLinear, which fuses several projections and splits its weight's rows over the ranks.

    B has a row for each of the layer's rows, adapted or not, because Megatron needs parameters of equal size on all
    tensor-parallel ranks. A projection with a lower LoRA rank than the others is padded.
    """

    def _build(self, owner: Any, base: Placements, specs: dict[str, AdapterSpec]) -> None:
        weight, rank = owner.weight, self._rank
        rows, columns = weight.shape
        stacked = [
            Block(spec.a, (0, 0), (index * rank, 0), (spec.rank, columns)) for index, spec in enumerate(specs.values())
        ]
        self.a = self._parameter(weight, (len(specs) * rank, columns), ParallelMode.REPLICATED, stacked)

        adapted = [block for block in base[weight].blocks if block.name in specs]
        blocks = [
            Block(specs[block.name].b, block.offsets, block.start, (block.shape[0], specs[block.name].rank))
            for block in adapted
        ]
        self.b = self._parameter(weight, (rows, rank), ParallelMode.TENSOR_PARALLEL, blocks)
        # The mask pairs each row of B with the A of its own projection.
        self._projection_mask = weight.new_zeros(rows, len(specs), 1)
        for block in adapted:
            self._projection_mask[block.start[0] : block.start[0] + block.shape[0], list(specs).index(block.name)] = 1
        # With dropout, each projection has a mask of its own. Otherwise one product serves them all.
        self._shares_input = all(spec.scale == self._specs[0].scale and not spec.dropout for spec in self._specs)
        owner.register_forward_hook(self._add_update)

    def _add_update(self, _layer: Module, inputs: tuple[Tensor], output: LayerOutput) -> LayerOutput:
        if self._shares_input:
            low_rank = self._project_down(inputs[0], self.a)
        else:
            parts = [self._project_down(inputs[0], a, index) for index, a in enumerate(self.a.split(self._rank))]
            low_rank = torch.cat(parts, dim=-1)
        low_rank = tensor_parallel.gather_from_sequence_parallel_region(low_rank)
        return _AddProduct.apply(output[0], low_rank, (self.b[:, None] * self._projection_mask).flatten(1)), output[1]


class _RowParallelAdapter(_Adapter):
    """Adapts a RowParallelLinear, which splits its weight's columns over the tensor-parallel ranks."""

    def _build(self, owner: Any, base: Placements, specs: dict[str, AdapterSpec]) -> None:
        weight = owner.weight
        (block,) = base[weight].blocks
        spec, a, b = specs[block.name], (self._rank, weight.shape[1]), (len(weight), self._rank)
        self.a = self._parameter(weight, a, ParallelMode.TENSOR_PARALLEL, [Block(spec.a, block.offsets, (0, 0), a)])
        self.b = self._parameter(weight, b, ParallelMode.REPLICATED, [Block(spec.b, (0, 0), (0, 0), b)])
        owner.register_forward_hook(self._add_update)

    def _add_update(self, _layer: Module, inputs: tuple[Tensor], output: LayerOutput) -> LayerOutput:
        low_rank = tensor_parallel.reduce_scatter_to_sequence_parallel_region(self._project_down(inputs[0], self.a))
        return _AddProduct.apply(output[0], low_rank, self.b), output[1]


class _ExpertAdapter(_Adapter):
    """Adapts one projection in all the experts that this rank holds, whose A and B it stacks as PEFT does."""

    def _build(self, owner: Any, base: Placements, specs: dict[str, AdapterSpec]) -> None:
        weight, rank, all_experts = owner.weight, self._rank, owner.config.num_moe_experts
        (spec,), (block,) = specs.values(), base[weight].blocks
        (local_experts, rows, columns), first = weight.shape, block.offsets[0]

        a = (local_experts * rank, columns)
        self.a = self._parameter(weight, a, ParallelMode.EXPERT_PARALLEL, [Block(spec.a, (first * rank, 0), (0, 0), a)])
        blocks = [
            Block(spec.b, (0, index * all_experts + first), (0, index * local_experts), (rows, local_experts))
            for index in range(rank)
        ]
        self.b = self._parameter(weight, (rows, rank * local_experts), ParallelMode.EXPERT_PARALLEL, blocks)
        owner.register_forward_hook(self._add_update)

    def _add_update(self, _layer: Module, inputs: tuple[Tensor, Tensor], output: Tensor) -> Tensor:
        (rows, ends), (spec,) = inputs, self._specs
        return output + grouped_lora(dropout(rows, spec.dropout, self.training), self.a, self.b, spec.scale, ends)
