"""A region is a module whose forward pass has a compiled form, which may take the place of the module's own."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

# torch compiles a graph of its own for a size of 0 or 1.
_FEWEST_TOKENS = 2


@dataclass(frozen=True)
class Call:
    """The arguments of one forward pass of a region."""

    # These come first among the positional arguments. Gradients flow to them, and to no other.
    inputs: Sequence[Tensor]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tokens: int
    training: bool

    def needing_gradients(self, needs: bool) -> "Call":
        """The first layer's input differs from the others' in this, which would cost a compilation."""
        inputs = [each if each.requires_grad == needs else each.detach().requires_grad_(needs) for each in self.inputs]
        return replace(self, inputs=inputs)


class Region(ABC):
    # The number of `Call.inputs`, and the first one's dimension that has the tokens.
    inputs = 1
    token_dimension = 0

    def __init__(self, module: Any) -> None:
        self.module, self._own_forward = module, module.forward

    def run_by(self, runner: Callable[["Region", Call], Any] | None) -> None:
        """Sends the module's forward passes to `runner`. With None, the module is as it was."""

        def forward(*args: Any, **kwargs: Any) -> Any:
            assert runner
            tokens = args[0].shape[self.token_dimension]
            call = Call(args[: self.inputs], args[self.inputs :], kwargs, tokens, self.module.training)
            return runner(self, call) if tokens >= _FEWEST_TOKENS else self.eager(call)

        self.module.forward = forward if runner else self._own_forward

    def weights(self) -> list[Tensor]:
        return [weight for weight in self.module.parameters() if weight.requires_grad]

    def eager(self, call: Call) -> Any:
        """Runs the module as a job without `strategy.compile` does."""
        return self._own_forward(*call.inputs, *call.args, **call.kwargs)

    @abstractmethod
    def plain(self, call: Call) -> Any:
        """Runs the code that is compiled, without compiling it. It touches nothing of the engine's but the weights."""

    @abstractmethod
    def compiled(self, call: Call) -> Any: ...


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """Applies a function to the tensors in nested tuples, lists and dictionaries."""
    if isinstance(value, dict):
        return {name: map_tensors(function, each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return type(value)(map_tensors(function, each) for each in value)
    return function(value) if torch.is_tensor(value) else value
