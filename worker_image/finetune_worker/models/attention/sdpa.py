"""Attention by one call of scaled_dot_product_attention a sequence. It supports no window, soft cap or sinks."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models.attention.options import AttentionOptions, repeat_kv
from finetune_worker.models.selective import product


def supports(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    return options.window is None and options.soft_cap is None and options.sinks is None


def attend(query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, options: AttentionOptions) -> Tensor:
    query, key = query.to(value.dtype), key.to(value.dtype)
    if query.is_cuda:
        # Where flash attention cannot run, CUDA uses its memory-efficient kernel, which takes no grouped heads.
        key, value = repeat_kv(query, key, value)
    grouped = query.shape[1] != key.shape[1]
    kernel = partial(
        scaled_dot_product_attention, dropout_p=options.dropout, is_causal=True, scale=options.scale, enable_gqa=grouped
    )
    outputs = []
    for sequence in zip(*(states.split(list(layout.lengths)) for states in (query, key, value)), strict=True):
        output = product(kernel, *(states.transpose(0, 1)[None] for states in sequence))
        outputs.append(output.squeeze(0).transpose(0, 1))
    return torch.cat(outputs)
