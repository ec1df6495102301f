"""Keeps autograd from holding on to the weights that ZeRO-3 releases after a layer's forward pass.

ZeRO-3 releases a weight by swapping its data, so a saved view of it keeps the gathered copy alive. DeepSpeed mends
that for linear layers only, and fused experts, which are most of their model, are used through views.
"""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class _PlaceInWeight:
    weight: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def by_reference() -> torch.autograd.graph.saved_tensors_hooks:
    """For a forward pass. The backward pass finds each view in its weight, which has been gathered again by then."""
    return torch.autograd.graph.saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Tensor | _PlaceInWeight:
    owner = tensor if tensor._base is None else tensor._base
    if not hasattr(owner, "ds_id"):
        return tensor.detach()
    return _PlaceInWeight(owner, tensor.shape, tensor.stride(), int(tensor.storage_offset() - owner.storage_offset()))


def _unpack(saved: Tensor | _PlaceInWeight) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    weight = saved.weight.detach()
    return weight.as_strided(saved.shape, saved.strides, weight.storage_offset() + saved.offset)
