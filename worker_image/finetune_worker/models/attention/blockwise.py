"""Attention in plain torch, for what no other kernel supports. It holds the scores of one query block at a time."""

from bisect import bisect_right
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import dropout
from torch.utils.checkpoint import checkpoint

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models.attention.options import AttentionOptions
from finetune_worker.models.selective import product

# A block spans several short sequences, so a GPU gets few calls. A larger block computes more masked scores.
BLOCK = 512


def supports(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    return True


def attend(query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, options: AttentionOptions) -> Tensor:
    return product(partial(_attend, layout, options), query, key, value)


def _attend(layout: SequenceLayout, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    window, starts = options.window or len(query), list(accumulate(layout.lengths, initial=0))
    indices = torch.arange(len(query), dtype=layout.bounds.dtype, device=query.device)
    sequence_start = layout.bounds[torch.searchsorted(layout.bounds, indices, right=True) - 1]
    first_visible = torch.maximum(sequence_start, indices - (window - 1))
    outputs = []
    for index, queries in enumerate(query.split(BLOCK)):
        start, end = index * BLOCK, index * BLOCK + len(queries)
        # This is the first query's `first_visible`, computed again on the host to avoid waiting for the GPU.
        first_key = max(starts[bisect_right(starts, start) - 1], start - (window - 1))
        visibility = first_visible[start:end], indices[start:end], indices[first_key:end]
        block = queries, key[first_key:end], value[first_key:end], *visibility, options
        outputs.append(checkpoint(_attend_block, *block, use_reentrant=False, preserve_rng_state=bool(options.dropout)))
    return torch.cat(outputs)


def _attend_block(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    first_visible: Tensor,
    last_visible: Tensor,
    indices: Tensor,
    options: AttentionOptions,
) -> Tensor:
    """Computes attention for one block of queries, each of which sees the keys between its two bounds.

    In the einsums q is the query, k the key, h the key-value head, g the query head within its group, and d the head
    size.
    """
    scale = query.shape[-1] ** -0.5 if options.scale is None else options.scale
    query = (query * scale).to(value.dtype).unflatten(1, (key.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", query, key.to(value.dtype)).float()
    if options.soft_cap is not None:
        scores = (scores / options.soft_cap).tanh() * options.soft_cap
    scores = scores.masked_fill((indices < first_visible[:, None]) | (indices > last_visible[:, None]), -torch.inf)
    if options.sinks is not None:
        sinks = options.sinks.float().view(*scores.shape[:2], 1, 1).expand(-1, -1, len(query), 1)
        scores = torch.cat([scores, sinks], dim=-1)
    weights = dropout(scores.softmax(-1)[..., : len(key)].to(value.dtype), options.dropout)
    return torch.einsum("hgqk,khd->qhgd", weights, value).flatten(1, 2)
