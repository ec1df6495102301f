"""Attention for sequence packing, in which no sequence sees another.

This file registers it with transformers and chooses a kernel. Each kernel is a module with `supports` and `attend`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models.attention import blockwise, flash, sdpa, two_way
from finetune_worker.models.attention.head_exchange import attend_by_heads
from finetune_worker.models.attention.options import AttentionOptions
from finetune_worker.models.attention.two_way import TwoWayBlocks

IMPLEMENTATION = "per_sequence"
# The first kernel that supports a call is used, so the fastest comes first.
_KERNELS = (flash, sdpa, blockwise)

# The probe reads here what layers asked for that packed attention cannot do. Raising an error in the probe's forward
# pass would leave a sharded model half gathered.
unsupported_requests: set[str] = set()
# The sliding window that each layer has asked for, by the layer's index.
requested_windows: dict[int | None, int | None] = {}
_is_probing = ContextVar("is_probing", default=False)


@contextmanager
def probing() -> Iterator[None]:
    """Makes attention note what it cannot do and return zeros, where it would otherwise raise an error."""
    unsupported_requests.clear()
    requested_windows.clear()
    token = _is_probing.set(True)
    try:
        yield
    finally:
        _is_probing.reset(token)


def use(model: Any, implementation: str) -> None:
    """Sets the attention of a model's language model. Its encoders keep theirs, which is not causal."""
    text_config = model.config.get_text_config()
    if text_config is model.config:
        model.set_attn_implementation(implementation)
        return
    keys = [key for key in model.config.sub_configs if getattr(model.config, key, None) is text_config]
    model.set_attn_implementation(dict.fromkeys(["", *keys], implementation))


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    layout: SequenceLayout,
    options: AttentionOptions,
    blocks: TwoWayBlocks | None = None,
) -> Tensor:
    """Computes causal attention within each packed sequence. Inputs and output are [tokens, heads, head size]."""

    def on_this_rank(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        key, value = layout.expand(key), layout.expand(value)
        kernel = next(kernel for kernel in _KERNELS if kernel.supports(query, value, options))
        output = layout.deduplicate(kernel.attend(layout.expand(query), key, value, layout, options))
        if blocks is None:
            return output
        return output.index_copy(0, blocks.places, two_way.attend(query, key, value, layout, options, blocks))

    if layout.context_group is None:
        return on_this_rank(query, key, value, options)
    return attend_by_heads(on_this_rank, query, key, value, options, layout.context_group)


def _attention_forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sequence_layout: SequenceLayout | None = None,
    two_way_blocks: TwoWayBlocks | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **kwargs: Any,
) -> tuple[Tensor, None]:
    """Adapts `attend` to transformers' AttentionInterface, whose inputs are [1, heads, tokens, head size]."""
    requested_windows[getattr(module, "layer_idx", None)] = sliding_window
    problems = {
        "has a position bias": kwargs.get("position_bias") is not None,
        "builds a mask of its own": attention_mask is not None,
        "cannot be told the sequences' lengths": sequence_layout is None,
        "has more keys than tokens": key.shape[2] != query.shape[2],
    }
    unsupported_requests.update(problem for problem, applies in problems.items() if applies)
    if sequence_layout is None or any(problems.values()):
        if not _is_probing.get():
            raise RuntimeError(
                f"The model's attention {' and '.join(unsupported_requests)}, which the probe did not see."
            )
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[3]), None
    query, key, value = (states.squeeze(0).transpose(0, 1) for states in (query, key, value))
    options = AttentionOptions(scaling, dropout, sequence_layout.binding(sliding_window), softcap, s_aux)
    return attend(query, key, value, sequence_layout, options, two_way_blocks)[None], None


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
