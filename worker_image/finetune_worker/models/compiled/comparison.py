"""Compares a region's compiled output and gradients with those of the same code uncompiled."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from finetune_worker.compat.compiler import let_vary
from finetune_worker.models.compiled.region import Call, Region, map_tensors

# Of the random weights and gradients. Larger gradients could overflow in fp16.
_DEVIATION = 0.02


def with_varying_tokens(call: Call, usual_tokens: int, training: bool) -> Call:
    """Returns a call on the same values, for which the compiler makes a graph that takes any number of tokens."""

    def marked(tensor: Tensor, needs_gradient: bool = False) -> Tensor:
        tensor = tensor.detach().requires_grad_(needs_gradient)
        if call.tokens in tensor.shape:
            let_vary(tensor, tensor.shape.index(call.tokens), usual_tokens)
        return tensor

    args, kwargs = map_tensors(marked, (call.args, call.kwargs))
    inputs = [marked(each, training) for each in call.inputs]
    return replace(call, inputs=inputs, args=args, kwargs=kwargs, training=training)


@torch.enable_grad()
def training_difference(region: Region, call: Call) -> float:
    """Returns the largest relative difference among the outputs, and among the gradients. It may be NaN."""
    weights = region.weights()
    with _without_zeros(weights):
        expected, actual = (_outputs_and_gradients(run, call, weights) for run in (region.plain, region.compiled))
    return torch.stack(list(map(_difference, actual, expected))).max().item()


def _outputs_and_gradients(run: Callable[[Call], Any], call: Call, weights: list[Tensor]) -> list[list[Tensor]]:
    device = call.inputs[0].device
    outputs: list[Tensor] = []
    # Both runs get the same dropout masks, and the same gradients of their outputs.
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        map_tensors(outputs.append, run(call))
    generator = torch.Generator().manual_seed(0)
    upstream = [(torch.randn(output.shape, generator=generator) * _DEVIATION).to(output) for output in outputs]
    with torch.autocast(device.type, enabled=False):
        gradients = torch.autograd.grad(outputs, [*call.inputs, *weights], upstream, materialize_grads=True)
    return [[output.detach() for output in outputs], list(gradients)]


def _difference(actual: list[Tensor], expected: list[Tensor]) -> Tensor:
    def norms(tensors: Iterator[Tensor]) -> Tensor:
        return torch.stack([torch.linalg.vector_norm(tensor, dtype=torch.float32) for tensor in tensors])

    sizes, errors = norms(iter(expected)), norms(one - other for one, other in zip(actual, expected, strict=True))
    # A gradient that is nearly zero, such as that of a key's bias, is all rounding. So the others set a floor.
    return (errors / sizes.clamp(min=sizes.median()).clamp(min=torch.finfo().tiny)).max()


@contextmanager
def _without_zeros(weights: list[Tensor]) -> Iterator[None]:
    """LoRA's B starts at zero, which would hide any fault in the adapter's product and in the gradient of its A."""
    zeros = [weight.data for weight in weights if not weight.any()]
    generator = torch.Generator().manual_seed(0)
    try:
        for weight in zeros:
            weight.copy_(torch.randn(weight.shape, generator=generator) * _DEVIATION)
        yield
    finally:
        for weight in zeros:
            weight.zero_()
