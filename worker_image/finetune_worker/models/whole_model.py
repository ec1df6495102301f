"""Builds a job's model unsharded and frozen, to generate or to score with."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from finetune_worker.common import heartbeat
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.names import tensor_name


def whole_model(
    model_spec: ModelSpec, dtype: torch.dtype, device: torch.device, shared: Mapping[str, Tensor]
) -> tuple[Any, dict[str, Tensor]]:
    """Returns the model and its tensors by name. It uses the `shared` ones, and all others get their initial values."""
    model, weights = model_spec.meta_model(dtype, checkpoint_activations=False), {}
    for parameter_name, parameter in model.named_parameters():
        if (name := tensor_name(parameter_name)) in shared:
            weights[name] = shared[name].detach()
        else:
            weights[name] = torch.empty(parameter.shape, dtype=dtype_to_run(parameter, dtype), device=device)
            model_spec.fill(TensorShard.whole(name, weights[name]))
            heartbeat.beat()
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(weights[name], requires_grad=False))
    return model.to(device).eval(), weights


def dtype_to_run(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Quantized weights stay the integers that they are."""
    return dtype if weight.is_floating_point() else weight.dtype
