"""Attention by one call of CUDA's variable-length flash kernel. It supports windows and sinks, but no soft cap."""

import inspect
from functools import cache, partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from finetune_worker.compat.torch_private import flash_attention_backward, flash_attention_forward
from finetune_worker.data.layout import SequenceLayout
from finetune_worker.models.attention.options import AttentionOptions, repeat_kv
from finetune_worker.models.selective import product

# torch 2.11's `varlen_attn` does not support grouped-query attention.
_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


def supports(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    size = query.shape[-1]
    # Head sizes above 192 and up to 224 have no backward kernel on some GPUs.
    has_kernel = size == value.shape[-1] and size % 8 == 0 and (size <= 192 or 224 < size <= 256)
    is_plain = not options.dropout and options.soft_cap is None and value.dtype != torch.float32
    return query.is_cuda and has_kernel and is_plain and _is_available(query.device)


@cache
def _is_available(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)


def attend(query: Tensor, key: Tensor, value: Tensor, layout: SequenceLayout, options: AttentionOptions) -> Tensor:
    # Autocast does not reach this kernel, and a rotary embedding may have left the query and key in fp32.
    return product(partial(_attend, layout, options), query.to(value.dtype), key.to(value.dtype), value)


def _attend(layout: SequenceLayout, options: AttentionOptions, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    bounds = layout.bounds, layout.bounds, max(layout.lengths), max(layout.lengths)
    window_left = -1 if options.window is None else options.window - 1
    if options.sinks is not None:
        return _FlashAttentionWithSinks.apply(
            query, key, value, options.sinks.float(), bounds, options.scale, window_left
        )
    gqa: dict[str, Any] = {"enable_gqa": True} if _SUPPORTS_GQA else {}
    if not gqa:
        key, value = repeat_kv(query, key, value)
    output = varlen_attn(query, key, value, *bounds, scale=options.scale, window_size=(window_left, 0), **gqa)
    return cast(Tensor, output)


class _FlashAttentionWithSinks(torch.autograd.Function):
    """Flash attention with attention sinks.

    A sink only adds to the softmax's denominator, so it rescales the kernel's output and its log-sum-exp. The backward
    kernel gives the right gradients if it is handed both of them rescaled.
    """

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor,
        bounds: tuple[Tensor, Tensor, int, int],
        scale: float | None,
        window_left: int,
    ) -> Tensor:
        ctx.arguments = bounds, scale, window_left
        output, lse, random_state = flash_attention_forward((query, key, value), *ctx.arguments)
        lse_with_sinks = torch.logaddexp(lse, sinks[:, None])
        output.mul_((lse - lse_with_sinks).exp_().T[..., None])
        ctx.save_for_backward(query, key, value, output, lse_with_sinks, sinks, *random_state)
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, lse, sinks, *random_state = ctx.saved_tensors
        grad_states = flash_attention_backward(
            grad_output.contiguous(), (query, key, value), output, lse, random_state, *ctx.arguments
        )
        grad_sinks = None
        if ctx.needs_input_grad[3]:
            delta = grad_output.float().mul(output).sum(-1).T
            grad_sinks = -((sinks[:, None] - lse).exp_() * delta).sum(1)
        return *grad_states, grad_sinks, None, None, None
