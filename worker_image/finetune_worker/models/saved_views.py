"""Lets autograd save where a view lies in another tensor, without keeping that tensor's memory."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune_worker.compat.torch_private import base_of


@dataclass(frozen=True)
class SavedView:
    # This gives the tensor that the view lies in, as it is during the backward pass.
    owner: Callable[[], Tensor]
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, view: Tensor, owner: Tensor, later_owner: Callable[[], Tensor]) -> "SavedView":
        return cls(later_owner, view.shape, view.stride(), int(view.storage_offset() - owner.storage_offset()))


def pack_weights(tensor: Tensor) -> Tensor | SavedView:
    """ZeRO-3 releases a weight by swapping its data, so a saved view of it would keep the gathered copy alive."""
    owner = base_of(tensor)
    return SavedView.of(tensor, owner, owner.detach) if isinstance(owner, torch.nn.Parameter) else tensor.detach()


def unpack(saved: Tensor | SavedView) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    owner = saved.owner()
    return owner.as_strided(saved.shape, saved.strides, owner.storage_offset() + saved.offset)


def weights_by_reference() -> torch.autograd.graph.saved_tensors_hooks:
    """Makes a forward pass save only where each view lies in its weight, which may be released until it is needed."""
    return torch.autograd.graph.saved_tensors_hooks(pack_weights, unpack)
