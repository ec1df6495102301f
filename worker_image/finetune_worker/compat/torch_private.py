"""The private names of torch that the worker uses, each for want of a public one that does the same."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode


def foreach_norm(tensors: list[Tensor]) -> list[Tensor]:
    """Returns the L2 norm of each tensor. A GPU runs a few kernels for the whole list, not one for each tensor."""
    return list(torch._foreach_norm(tensors))


def foreach_mul_(tensors: list[Tensor], factor: float) -> None:
    """Multiplies each tensor in place. A GPU runs a few kernels for the whole list, not one for each tensor."""
    torch._foreach_mul_(tensors, factor)


def foreach_copy_(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copies each source into its target. A GPU runs a few kernels for the whole list, not one for each tensor."""
    torch._foreach_copy_(targets, sources)


def foreach_zero_(tensors: list[Tensor]) -> None:
    """Zeroes each tensor in place. A GPU runs a few kernels for the whole list, not one for each tensor."""
    torch._foreach_zero_(tensors)


def base_of(tensor: Tensor) -> Tensor:
    """Returns the tensor that this one is a view of, or this one if it is no view."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Returns a number that grows whenever the tensor, or a view of it, is changed in place."""
    return tensor._version


def fake_tensor_mode() -> AbstractContextManager[Any]:
    """Returns a context in which new tensors have a shape and a device, but no memory. Real ones may be inputs."""
    return FakeTensorMode(allow_non_fake_inputs=True)


def flash_attention_forward(
    states: Sequence[Tensor], bounds: tuple[Tensor, Tensor, int, int], scale: float | None, window_left: int
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """Returns causal flash attention's output, its log-sum-exp as [heads, tokens], and the kernel's random state.

    The public `varlen_attn` drops the gradient of the log-sum-exp, which attention sinks need.

    `states` are the query, key and value. `bounds` are the cumulative lengths of the queries and of the keys, and
    then the longest of each. A `window_left` of -1 means no sliding window. There is no dropout.
    """
    output, lse, *random_state, _ = torch.ops.aten._flash_attention_forward(
        *states, *bounds, 0.0, window_left < 0, False, scale=scale, window_size_left=window_left, window_size_right=0
    )
    return output, lse, random_state


def flash_attention_backward(
    grad_output: Tensor,
    states: Sequence[Tensor],
    output: Tensor,
    lse: Tensor,
    random_state: Sequence[Tensor],
    bounds: tuple[Tensor, Tensor, int, int],
    scale: float | None,
    window_left: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the gradients of the query, key and value that `flash_attention_forward` was given.

    Unlike `varlen_attn`'s backward pass, this one takes an output and a log-sum-exp that the caller has rescaled.
    """
    options = {"scale": scale, "window_size_left": window_left, "window_size_right": 0}
    return torch.ops.aten._flash_attention_backward(
        grad_output, *states, output, lse, *bounds, 0.0, window_left < 0, *random_state, **options
    )
