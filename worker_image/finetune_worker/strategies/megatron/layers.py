"""Lists the modules of a transformer layer one by one, because Megatron's presets use Apex's where they can."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_dropout import get_bias_dropout_add
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import ModuleSpec, TransformerConfig, TransformerLayer, TransformerLayerSubmodules
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLP, MLPSubmodules
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models.attention import AttentionOptions, attend
from finetune_worker.models.fused_layers import apply_rotary_pos_emb
from finetune_worker.models.selective import SelectiveCheckpoints, product
from finetune_worker.strategies.megatron.activation import GatedActivation
from finetune_worker.strategies.megatron.experts import GroupedExperts
from finetune_worker.strategies.megatron.families import Architecture


@dataclass
class PackedSequences(PackedSeqParams):
    """Carries a micro-batch's layout through Megatron's layers to `PackedAttention`."""

    layout: SequenceLayout | None = None
    # The layout covers this many tokens. Any after them are padding that gives the tensor-parallel ranks equal shares.
    tokens: int = 0
    # The rotary embedding's cosines and sines, which Megatron's own would compute again twice in each layer.
    rotation: tuple[Tensor, ...] = ()


class Rotation(torch.nn.Module):
    """Applies the rotary embedding. It is a module so that `fusions` can find it."""

    def forward(self, query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return apply_rotary_pos_emb(query, key, cos, sin)


class PackedAttention(torch.nn.Module):
    """Rotates, and attends within packed sequences, which Megatron cannot do without Transformer Engine."""

    def __init__(self, config: TransformerConfig, window: int | None, **_options: Any) -> None:
        super().__init__()
        self._scale, self._dropout, self._window = config.softmax_scale, config.attention_dropout, window
        self._rotation = Rotation()

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        _mask: None,
        packed_seq_params: PackedSequences,
        **_options: Any,
    ) -> Tensor:
        """Takes [tokens, 1, heads, size] and returns [tokens, 1, heads * size]."""
        layout, padding = packed_seq_params.layout, len(query) - packed_seq_params.tokens
        assert layout
        query, key, value = ((states[:-padding] if padding else states).squeeze(1) for states in (query, key, value))
        cos, sin = packed_seq_params.rotation
        query, key = self._rotation(query, key, cos, sin)
        options = AttentionOptions(self._scale, self._dropout * self.training, layout.binding(self._window))
        output = attend(query, key, value, layout, options).flatten(1)
        return (pad(output, (0, 0, 0, padding)) if padding else output)[:, None]


class SequenceParallelRMSNorm(torch.nn.RMSNorm):
    """torch's RMSNorm with Megatron's constructor. Megatron's own wrapper of it refuses sequence parallelism."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)


class _Kept(torch.nn.Module):
    """A projection whose result selective checkpointing keeps. That is the call's, which an adapter's hook adds to."""

    def __call__(self, inputs: Tensor) -> Any:
        return product(super().__call__, inputs)


class KeptColumnParallelLinear(_Kept, ColumnParallelLinear):
    pass


class KeptRowParallelLinear(_Kept, RowParallelLinear):
    pass


def checkpoint_selectively(layers: Iterable[TransformerLayer]) -> None:
    """Megatron's own selective recomputation is of attention, which is the costliest part at long sequences."""
    contexts = SelectiveCheckpoints()

    def checkpointed(forward: Callable[..., Any], hidden_states: Tensor, **options: Any) -> Any:
        return checkpoint(partial(forward, **options), hidden_states, use_reentrant=False, context_fn=contexts)

    for layer in layers:
        layer.forward = partial(checkpointed, layer.forward)


def pipeline_stage_layers(
    config: TransformerConfig, architecture: Architecture, windows: Sequence[int | None]
) -> TransformerBlockSubmodules:
    """`windows` has the sliding window of each of the model's layers."""
    first = get_transformer_layer_offset(config)
    numbers = range(first, first + get_num_layers_to_build(config))
    layers = [_layer_spec(architecture, number, windows[number]) for number in numbers]
    return TransformerBlockSubmodules(layer_specs=layers, layer_norm=SequenceParallelRMSNorm)


def _layer_spec(architecture: Architecture, number: int, window: int | None) -> ModuleSpec:
    head_norm = SequenceParallelRMSNorm if architecture.query_key_norm else None
    attention = SelfAttentionSubmodules(
        linear_qkv=KeptColumnParallelLinear,
        core_attention=partial(PackedAttention, window=window),
        linear_proj=RowParallelLinear,
        q_layernorm=head_norm,
        k_layernorm=head_norm,
    )
    if architecture.is_sparse(number):
        feed_forward = ModuleSpec(MoELayer, submodules=MoESubmodules(experts=ModuleSpec(GroupedExperts)))
    else:
        projections = MLPSubmodules(
            linear_fc1=KeptColumnParallelLinear, activation_func=GatedActivation, linear_fc2=KeptRowParallelLinear
        )
        feed_forward = ModuleSpec(MLP, submodules=projections)
    modules = TransformerLayerSubmodules(
        input_layernorm=SequenceParallelRMSNorm,
        self_attention=ModuleSpec(SelfAttention, params={"attn_mask_type": AttnMaskType.causal}, submodules=attention),
        self_attn_bda=get_bias_dropout_add,
        pre_mlp_layernorm=SequenceParallelRMSNorm,
        mlp=feed_forward,
        mlp_bda=get_bias_dropout_add,
    )
    return ModuleSpec(TransformerLayer, submodules=modules)
