"""Attention over packed sequences: one causal call for each, so that none sees another and no mask is built."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

IMPLEMENTATION = "per_sequence"
_UNSUPPORTED = {"softcap": "soft-caps its scores", "s_aux": "has sinks", "position_bias": "has a position bias"}

# What the function was asked for and could not do. It does not raise, which would leave a sharded model half gathered.
shortcomings: set[str] = set()


def attend(
    query: Tensor, key: Tensor, value: Tensor, lengths: Sequence[int], scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Takes [1, heads, tokens, size] and gives [1, tokens, heads, size]."""
    grouped = query.shape[1] != key.shape[1]
    if grouped and query.is_cuda and query.dtype == torch.float32:
        # CUDA's only memory-saving fp32 kernel takes no grouped heads.
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], dim=1) for states in (key, value))
        grouped = False
    sequences = zip(*(states.split(list(lengths), dim=2) for states in (query, key, value)), strict=True)
    outputs = [
        scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale, dropout_p=dropout, enable_gqa=grouped)
        for q, k, v in sequences
    ]
    return torch.cat([output.transpose(1, 2) for output in outputs], dim=1)


def _per_sequence(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sequence_lengths: Sequence[int] | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    shortcomings.update(problem for name, problem in _UNSUPPORTED.items() if options.get(name) is not None)
    if attention_mask is not None:
        shortcomings.add("builds a mask of its own")
    if sequence_lengths is None:
        shortcomings.add("cannot be told the sequences' lengths")
    return attend(query, key, value, sequence_lengths or [query.shape[2]], scaling, dropout), None


AttentionInterface.register(IMPLEMENTATION, _per_sequence)
