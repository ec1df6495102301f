"""Chooses the projections of a transformers model whose results selective activation checkpointing keeps."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from finetune_worker.models.lora import is_plain_linear, is_projection
from finetune_worker.models.nf4 import Nf4Linear
from finetune_worker.models.selective import product

# This is a small product with a large result. If it were kept, a Llama would save less than a third of its activations.
_ATTENTION_OUTPUT = "o_proj"


def keep_projections(model: torch.nn.Module) -> None:
    """Makes each projection a `selective.product`. Call it after anything else that replaces their `forward`."""
    for name, layer in _outermost_linear_layers(model):
        if is_projection(name) and not name.endswith(_ATTENTION_OUTPUT):
            layer.forward = partial(_project, layer.forward)


def _outermost_linear_layers(module: torch.nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, child in module.named_children():
        if isinstance(child, LoraLinear | Nf4Linear) or is_plain_linear(child):
            yield f"{prefix}{name}", child
        else:
            yield from _outermost_linear_layers(child, f"{prefix}{name}.")


def _project(forward: Callable[..., Tensor], inputs: Tensor, *arguments: Any, **options: Any) -> Tensor:
    if torch.is_autocast_enabled(device := inputs.device.type):
        # A cast inside the product would be kept.
        inputs = inputs.to(torch.get_autocast_dtype(device))
    return product(lambda inputs: forward(inputs, *arguments, **options), inputs)
