"""Copies a decoder layer for the compiler: transformers' own code over the same weights, with nothing added.

The engine's hooks would each break the graph, and our fused layers would hide from the compiler what it can fuse.
"""

from typing import Any

import torch
from peft.tuners.lora import Linear as LoraLinear
from torch import Tensor

from finetune_worker.compat.compiler import bare_copy

_ADAPTER = "default"


def plain_copy(module: Any, config: Any) -> torch.nn.Module:
    """`config` takes the place of the model's, and so chooses the attention."""
    copy: Any = bare_copy(module, lambda child: plain_copy(child, config), config=config, gradient_checkpointing=False)
    return _PlainLora(copy) if type(copy) is LoraLinear and _ADAPTER in copy.lora_A and not copy.lora_variant else copy


class _PlainLora(torch.nn.Module):
    """PEFT's own layer scales the adapter's wide result, which costs the backward pass a copy of the gradient."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.base_layer, self.dropout = layer.base_layer, layer.lora_dropout[_ADAPTER]
        self.lora_a, self.lora_b, self.scale = layer.lora_A[_ADAPTER], layer.lora_B[_ADAPTER], layer.scaling[_ADAPTER]

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(0, -2)
        low_rank = self.lora_a(self.dropout(rows)) * self.scale
        outputs = torch.addmm(self.base_layer(rows), low_rank, self.lora_b.weight.T)
        if self.lora_b.bias is not None:
            outputs = outputs + self.lora_b.bias * self.scale
        return outputs.unflatten(0, inputs.shape[:-1])
