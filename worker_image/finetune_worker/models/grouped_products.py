"""Sorts tokens by expert, and multiplies them with all the experts at once. All engines share this."""

from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, grouped_mm, linear, pad

# The grouped product needs each row to start at a multiple of 16 bytes. This many elements are, in every precision.
_ALIGNMENT = 8


def grouped_linear(rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
    """Applies `weights`, which is [experts, out, in], to rows that are sorted by expert and divided at `ends`."""
    if len(rows) and all(size % _ALIGNMENT == 0 for size in weights.shape[1:]) and _has_kernel(rows.device):
        # In an engine's flat buffer, a weight starts wherever the one before it ends.
        return grouped_mm(rows, (weights.clone() if weights.storage_offset() % _ALIGNMENT else weights).mT, offs=ends)
    parts = rows.tensor_split(ends[:-1].tolist())
    return torch.cat([linear(part, weight) for part, weight in zip(parts, weights.unbind(), strict=True)])


@cache
def _has_kernel(device: torch.device) -> bool:
    return device.type == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0)


def grouped_lora(rows: Tensor, a: Tensor, b: Tensor, scale: float, ends: Tensor) -> Tensor:
    """Returns what an adapter adds to `grouped_linear`.

    PEFT stacks the experts' adapters: `a` is [experts * LoRA rank, in], and `b` is [out, LoRA rank * experts].
    """
    a, b = a.unflatten(0, (len(ends), -1)), b.unflatten(1, (-1, len(ends))).permute(2, 0, 1)
    a, b = a.to(rows.dtype), b.to(rows.dtype, memory_format=torch.contiguous_format)
    if padding := -a.shape[1] % _ALIGNMENT:
        a, b = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
    return grouped_linear(grouped_linear(rows, a, ends) * scale, b.contiguous(), ends)


class Sorting:
    """Sorts copies of tokens by `experts`, which is [tokens, copies].

    Spreading and collecting are each other's gradient, and both only gather. Autograd would scatter with atomic sums,
    which round after each term and come in no fixed order.
    """

    def __init__(self, experts: Tensor) -> None:
        self.experts, self.order = experts.flatten().sort(stable=True)
        self._tokens = self.order // experts.shape[1]
        rows = torch.arange(len(self.order), device=experts.device)
        self._rows = torch.empty_like(rows).scatter_(0, self.order, rows).view(experts.shape)

    def spread(self, tokens: Tensor) -> Tensor:
        return _Gather.apply(tokens, self._tokens[:, None], self._rows)

    def collect(self, rows: Tensor) -> Tensor:
        """Returns the sum of each token's rows."""
        return _Gather.apply(rows, self._rows, self._tokens[:, None])


class _Gather(torch.autograd.Function):
    """Sums the rows that each line of `indices` names. `users` has, for each of those rows, the lines that name it."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, indices: Tensor, users: Tensor) -> Tensor:
        ctx.save_for_backward(users)
        return _sum_rows(rows, indices)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        return _sum_rows(grad_output, *ctx.saved_tensors), None, None


def _sum_rows(rows: Tensor, indices: Tensor) -> Tensor:
    if indices.shape[1] == 1:
        return rows.index_select(0, indices.flatten())
    return embedding_bag(indices, rows.detach(), mode="sum")
