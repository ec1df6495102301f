"""Context parallelism in the manner of DeepSpeed-Ulysses: around attention, the ranks trade tokens for heads.

Each rank then has some heads of all the tokens, so any kernel runs unchanged, with packed sequences and windows.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_worker.models.attention.options import AttentionOptions

_Exchange = Callable[[Tensor, list[int], dist.ProcessGroup], Tensor]


def attend_by_heads(
    attend: Callable[[Tensor, Tensor, Tensor, AttentionOptions], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    group: dist.ProcessGroup,
) -> Tensor:
    """Takes and returns all heads of this rank's tokens, and calls `attend` on this rank's heads of all tokens."""
    heads, ranks = query.shape[1], group.size()
    counts = [heads // ranks + (rank < heads % ranks) for rank in range(ranks)]
    # A key's head goes to every rank that has one of its queries. Its copies each serve this many of them.
    queries_per_key = math.gcd(heads // key.shape[1], *counts)
    if (copies := heads // key.shape[1] // queries_per_key) > 1:
        key, value = key.repeat_interleave(copies, dim=1), value.repeat_interleave(copies, dim=1)
    key_counts = [count // queries_per_key for count in counts]
    if options.sinks is not None:
        options = replace(options, sinks=options.sinks.split(counts)[group.rank()])

    def to_heads(states: Tensor, counts: list[int]) -> Tensor:
        # A rotary embedding under autocast leaves the query and the key in fp32, which would be twice the bytes.
        return _Exchanged.apply(states.to(value.dtype), counts, group, _scatter_heads, _gather_heads)

    output = attend(to_heads(query, counts), to_heads(key, key_counts), to_heads(value, key_counts), options)
    return _Exchanged.apply(output, counts, group, _gather_heads, _scatter_heads)


class _Exchanged(torch.autograd.Function):
    """An exchange only moves values, so its gradient is the opposite exchange."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, counts: list[int], group: dist.ProcessGroup, there: _Exchange, back: _Exchange
    ) -> Tensor:
        ctx.back, ctx.arguments = back, (counts, group)
        return there(states, counts, group)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.back(grad_output, *ctx.arguments), None, None, None, None


def _scatter_heads(states: Tensor, counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """Turns [this rank's tokens, all heads, size] into [all tokens, this rank's heads, size]."""
    tokens, heads, size = states.shape
    sent, sizes = states.new_empty(tokens * heads, size), [tokens * count for count in counts]
    for target, part in zip(sent.split(sizes), states.split(counts, dim=1), strict=True):
        target.view(part.shape).copy_(part)
    received = states.new_empty(tokens * len(counts), counts[group.rank()], size)
    dist.all_to_all_single(received.flatten(0, 1), sent, [sizes[group.rank()]] * len(counts), sizes, group)
    return received


def _gather_heads(states: Tensor, counts: list[int], group: dist.ProcessGroup) -> Tensor:
    """Reverses `_scatter_heads`."""
    tokens, size = len(states) // len(counts), states.shape[2]
    sizes = [tokens * count for count in counts]
    received = states.new_empty(sum(sizes), size)
    sent = states.contiguous().flatten(0, 1)
    dist.all_to_all_single(received, sent, sizes, [sizes[group.rank()]] * len(counts), group)
    return torch.cat([part.view(tokens, -1, size) for part in received.split(sizes)], dim=1)
