"""Runs transformers' stacks of experts, with an adapter beside the experts.

PEFT would add the adapter into a copy of all the experts in each micro-batch, and take that copy's whole gradient.
"""

from functools import partial
from typing import Any

import torch
from peft.tuners.lora import ParamWrapper
from torch import Tensor

from finetune_worker.compat.transformers_private import activate_experts, has_experts_interface, norm_after_experts
from finetune_worker.models import selective
from finetune_worker.models.grouped_products import Sorting, grouped_linear, grouped_lora

_ADAPTER = "default"
_PROJECTIONS = {"gate_up_proj", "up_proj", "down_proj"}


def is_stack(module: Any) -> bool:
    """Whether transformers' experts interface runs this module, which fixes its weights' names and its arithmetic."""
    return has_experts_interface(type(module))


def is_adapter(module: Any) -> bool:
    """Whether this is PEFT's wrapper around a stack, with adapters on projections only."""
    stack, adapters = _unwrap(module)
    return bool(adapters) and adapters.keys() <= _PROJECTIONS and is_stack(stack)


def is_merged_by_peft(module: Any) -> bool:
    """Whether this is an adapter on experts that have a forward pass of their own, such as Llama 4's."""
    return isinstance(module, ParamWrapper) and module.num_experts > 1 and not is_adapter(module)


def _unwrap(module: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the innermost module, and the wrappers around it by the weight that each one adapts."""
    adapters = {}
    while isinstance(module, ParamWrapper):
        adapters[module.parameter_name], module = module, module.base_layer
    return module, adapters


def forward(
    module: Any, dtype: torch.dtype, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """The forward pass of a stack or of its wrapper, whose arguments have transformers' names. It runs in `dtype`."""
    (stack, adapters), sorting = _unwrap(module), Sorting(top_k_index)
    numbers = torch.arange(stack.down_proj.shape[0], device=top_k_index.device, dtype=top_k_index.dtype)
    ends = torch.searchsorted(sorting.experts, numbers, right=True, out_int32=True)

    def project(name: str, rows: Tensor) -> Tensor:
        # Autocast does not reach the grouped product, and with fp32 weights CUDA would loop over the experts.
        weights = getattr(stack, name).to(dtype)
        outputs = grouped_linear(rows, weights.mT if stack.is_transposed else weights, ends)
        if (adapter := adapters.get(name)) is not None:
            a, b = adapter.lora_A[_ADAPTER].weight, adapter.lora_B[_ADAPTER].weight
            outputs = outputs + grouped_lora(rows, a, b, adapter.scaling[_ADAPTER], ends)
        return outputs + getattr(stack, f"{name}_bias").to(dtype)[sorting.experts] if stack.has_bias else outputs

    def project_down(rows: Tensor) -> Tensor:
        return sorting.collect(project("down_proj", rows))

    rows = sorting.spread(hidden_states.to(dtype))
    rows = selective.product(partial(project, "gate_up_proj" if stack.has_gate else "up_proj"), rows)
    rows = activate_experts(stack, rows).to(dtype)
    routing_weights = top_k_weights.to(dtype).flatten().gather(0, sorting.order)[:, None]
    if (norm := norm_after_experts(stack)) is None and not stack.has_bias:
        # What follows is linear, so the routing weights can apply here, where the rows are narrowest.
        return selective.product(project_down, rows * routing_weights)
    rows = selective.product(partial(project, "down_proj"), rows)
    return sorting.collect((norm(rows, sorting.experts).to(dtype) if norm else rows) * routing_weights)
