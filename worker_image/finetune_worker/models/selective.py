"""Selective activation checkpointing, which keeps a layer's products and computes the rest again.

It runs inside torch's non-reentrant checkpoint of a layer. When that computes the layer again, each `product` hands
back its first result without running. torch's own selective policy would instead put every operator through Python,
and cannot keep a result that LoRA has added to in place.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from finetune_worker.compat.torch_private import version_of
from finetune_worker.models.saved_views import SavedView, pack_weights, unpack

Result = TypeVar("Result")
_Runner = Callable[[Callable[..., Any], Sequence[Tensor]], Any]

_runner: ContextVar[_Runner | None] = ContextVar("runner", default=None)
# A Function gets a node in the graph only if one of its inputs needs a gradient.
_ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


def product(function: Callable[..., Result], *inputs: Tensor) -> Result:
    """Calls `function`, which returns a tensor or a tuple. In a selective checkpoint, it is not computed again.

    The inputs are computed again, and whatever else the function saves for its backward pass is kept.
    """
    if torch.compiler.is_compiling() or (runner := _runner.get()) is None:
        return function(*inputs)
    with _running(None):
        return runner(function, inputs)


class SelectiveCheckpoints:
    """The `context_fn` for the checkpoints of one model's layers."""

    def __init__(self) -> None:
        # Most layers only add their last product to the residual stream, so no gradient needs it. Gemma's norm does.
        self.needs_last_product = False

    def __call__(self) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
        products = _Products(self)
        return products.recording(), _running(products.replay)


@contextmanager
def _running(runner: _Runner | None) -> Iterator[None]:
    token = _runner.set(runner)
    try:
        yield
    finally:
        _runner.reset(token)


class _Products:
    """The products of one call of a layer, from its forward pass until it is computed again."""

    def __init__(self, checkpoints: SelectiveCheckpoints) -> None:
        self._checkpoints = checkpoints
        self._kept: deque[_Kept] = deque()

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _running(self._record):
            yield
        if self._kept and not self._checkpoints.needs_last_product:
            self._kept.pop()

    def _record(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        recomputed, owners = _Recomputed(inputs), list(inputs)

        def pack(tensor: Tensor) -> Tensor | SavedView:
            for index, owner in enumerate(owners):
                if _lies_in(tensor, owner):
                    return SavedView.of(tensor, owner, partial(recomputed.get, index))
            return pack_weights(tensor)

        with saved_tensors_hooks(pack, unpack):
            result = function(*inputs)
        # Autograd holds on to `pack`, which would keep the inputs.
        owners.clear()
        self._kept.append(_Kept.of(result, inputs))
        return result

    def replay(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> Any:
        # The checkpoint ends the recomputation here, if these are the last tensors that it was asked for.
        _Recomputed(inputs)
        if not self._kept:
            self._checkpoints.needs_last_product = True
        elif (kept := self._kept.popleft()).is_unchanged:
            return kept.restore()
        # What the function saved in the forward pass is still there.
        with saved_tensors_hooks(lambda _: None, lambda nothing: nothing):
            return function(*inputs)


def _lies_in(tensor: Tensor, owner: Tensor) -> bool:
    return tensor.untyped_storage() is owner.untyped_storage() and tensor.dtype == owner.dtype


class _Recomputed:
    """Hands tensors to the enclosing checkpoint, and gets them back from it in the backward pass."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._handle = _Saving.apply(_ANCHOR, *(tensor.detach() for tensor in tensors))
        self._tensors: Sequence[Tensor] = ()

    def get(self, index: int) -> Tensor:
        # A checkpoint gives each tensor out only once.
        self._tensors = self._tensors or self._handle.grad_fn.saved_tensors
        return self._tensors[index]


class _Saving(torch.autograd.Function):
    """A node outside the model's graph, which only saves tensors."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *tensors: Tensor) -> Tensor:
        ctx.save_for_backward(*tensors)
        return anchor.clone()


@dataclass(frozen=True)
class _Kept:
    """A product's result, and the state in which it left the random generator, since an adapter may have dropout."""

    # The result's items, which are detached if they are tensors.
    items: list[Any]
    is_tuple: bool
    versions: list[int]
    device: torch.device
    random_state: Tensor

    @classmethod
    def of(cls, result: Any, inputs: Sequence[Tensor]) -> "_Kept":
        items = [
            # With the same `requires_grad`, the operators that follow save the same tensors as they first did.
            item.detach().requires_grad_(item.requires_grad) if isinstance(item, Tensor) else item
            for item in (result if isinstance(result, tuple) else [result])
        ]
        device = inputs[0].device
        random_state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
        return cls(items, isinstance(result, tuple), _versions(items), device, random_state)

    @property
    def is_unchanged(self) -> bool:
        """False if the layer has gone on to change the result in place."""
        return _versions(self.items) == self.versions

    def restore(self) -> Any:
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(self.random_state, self.device)
        else:
            torch.set_rng_state(self.random_state)
        return tuple(self.items) if self.is_tuple else self.items[0]


def _versions(items: list[Any]) -> list[int]:
    return [version_of(item) for item in items if isinstance(item, Tensor)]
