"""Attention over packed sequences: none sees another, and no mask is built."""

import inspect
from functools import cache
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from finetune_worker.data.layout import Layout

IMPLEMENTATION = "per_sequence"
_UNSUPPORTED = {"softcap": "soft-caps its scores", "s_aux": "has sinks", "position_bias": "has a position bias"}
# Not in torch 2.11.
_FLASH_TAKES_GROUPS = "enable_gqa" in inspect.signature(varlen_attn).parameters

# What the function was asked for and could not do. It does not raise, which would leave a sharded model half gathered.
shortcomings: set[str] = set()


def attend(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, dropout: float = 0.0
) -> Tensor:
    """Takes and gives [tokens, heads, size]."""
    query, key, value = map(layout.spread, (query, key, value))
    kernel = _all_at_once if _suits_flash(query, value, dropout) else _one_by_one
    return layout.fold(kernel(query, key, value, layout, scale, dropout))


def _suits_flash(query: Tensor, value: Tensor, dropout: float) -> bool:
    size = query.shape[-1]
    fits = not dropout and value.dtype != torch.float32 and size == value.shape[-1] and size % 8 == 0
    # Larger heads have no backward kernel on some GPUs.
    return query.is_cuda and fits and size <= 192 and _has_flash(query.device)


@cache
def _has_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def _all_at_once(query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, _: float) -> Tensor:
    # Autocast does not reach this kernel, and a rotary embedding may have left these two in fp32.
    query, key = query.to(value.dtype), key.to(value.dtype)
    options: dict[str, Any] = {"enable_gqa": True} if _FLASH_TAKES_GROUPS else {}
    if not options:
        key, value = _ungrouped(query, key, value)
    longest, causal = max(layout.lengths), (-1, 0)
    bounds = layout.bounds, layout.bounds, longest, longest
    return cast(Tensor, varlen_attn(query, key, value, *bounds, scale=scale, window_size=causal, **options))


def _one_by_one(
    query: Tensor, key: Tensor, value: Tensor, layout: Layout, scale: float | None, dropout: float
) -> Tensor:
    if query.is_cuda and value.dtype == torch.float32:
        # CUDA's only memory-saving fp32 kernel takes no grouped heads.
        key, value = _ungrouped(query, key, value)
    grouped = query.shape[1] != key.shape[1]
    outputs = []
    for sequence in zip(*(states.split(list(layout.lengths)) for states in (query, key, value)), strict=True):
        q, k, v = (states.transpose(0, 1)[None] for states in sequence)
        output = scaled_dot_product_attention(q, k, v, None, dropout, is_causal=True, scale=scale, enable_gqa=grouped)
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)


def _ungrouped(query: Tensor, *others: Tensor) -> list[Tensor]:
    group = query.shape[1] // others[0].shape[1]
    return [states.repeat_interleave(group, dim=1) if group > 1 else states for states in others]


def _per_sequence(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sequence_layout: Layout | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    shortcomings.update(problem for name, problem in _UNSUPPORTED.items() if options.get(name) is not None)
    if attention_mask is not None:
        shortcomings.add("builds a mask of its own")
    if sequence_layout is None:
        shortcomings.add("cannot be told the sequences' lengths")
        return query.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    return attend(query, key, value, sequence_layout, scaling, dropout)[None], None


AttentionInterface.register(IMPLEMENTATION, _per_sequence)
