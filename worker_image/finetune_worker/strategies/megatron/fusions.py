"""What `strategy.compile` compiles under Megatron: the gated activation and the rotary embedding.

The rest of a layer is matrix products with their collectives, attention, and norms that CUDA has one kernel for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu

from finetune_worker.compat.compiler import compile_whole
from finetune_worker.models.compiled.region import Call, Region, map_tensors
from finetune_worker.strategies.megatron.activation import GatedActivation
from finetune_worker.strategies.megatron.layers import Rotation


def fusions_of(pipeline_stage: Any) -> list[Region]:
    gate, rotate = compile_whole(_gate), compile_whole(_rotate)
    regions: list[Region] = []
    for module in pipeline_stage.modules():
        if isinstance(module, Rotation):
            regions.append(_Fusion(module, _rotate, rotate, inputs=2))
        elif isinstance(module, GatedActivation) and pipeline_stage.config.activation_func is silu:
            regions.append(_Fusion(module, _gate, gate, inputs=1))
    return regions


def _gate(gate_and_up: Tensor) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return silu(gate) * up


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    def rotated(states: Tensor) -> Tensor:
        first, second = states.chunk(2, -1)
        return states * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]

    return rotated(query), rotated(key)


class _Fusion(Region):
    def __init__(self, module: Any, plain: Callable[..., Any], compiled: Callable[..., Any], inputs: int) -> None:
        super().__init__(module)
        self._plain, self._compiled, self.inputs = plain, compiled, inputs

    def plain(self, call: Call) -> Any:
        return self._plain(*call.inputs, *call.args)

    def compiled(self, call: Call) -> Any:
        # The graph for training saves only its inputs, so evaluation needs none of its own.
        with torch.enable_grad():
            output = self._compiled(*call.needing_gradients(True).inputs, *call.args)
        return output if torch.is_grad_enabled() else map_tensors(Tensor.detach, output)
