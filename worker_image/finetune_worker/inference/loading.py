"""Loads a whole model for inference, with the layers and the quantization that it has in training."""

from typing import Any, Literal

import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_api.what import Adapter, Model
from finetune_worker.common import heartbeat
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models import fused_layers
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.names import tensor_name


def model_spec_of(files: ModelFiles, quantization: Literal["none", "nf4"] = "none") -> ModelSpec:
    """Describes a model and its saved adapter, if it has one, where there is no job to do so."""
    adapter = Adapter.model_construct(path=files.adapter.source) if files.adapter else None
    model = Model.model_construct(path=files.source, adapter=adapter, quantization=quantization)
    return ModelSpec(Spec.model_construct(model=model), files, has_dropout=False)


def load_model(model_spec: ModelSpec, dtype: torch.dtype, device: torch.device) -> Any:
    """Returns the model with its initial weights, frozen and in eval mode. A new adapter changes nothing yet."""
    model = model_spec.meta_model(dtype, checkpoint_activations=False)
    for name, parameter in model.named_parameters():
        # Quantized weights stay the integers that they are.
        own_dtype = dtype if parameter.is_floating_point() else parameter.dtype
        weight = torch.empty(parameter.shape, dtype=own_dtype, device=device)
        model_spec.fill(TensorShard.whole(tensor_name(name), weight))
        torch.utils.swap_tensors(parameter, torch.nn.Parameter(weight, requires_grad=False))
        heartbeat.beat()
    fused_layers.fuse_layers(model, dtype)
    return model.to(device).eval()


def base_weights(model_spec: ModelSpec, dtype: torch.dtype) -> dict[str, Tensor]:
    """Returns the tensors that undo a model's adapter: zeros for LoRA, and the base's own for layers saved whole."""
    tensors = {name: torch.zeros(shape, dtype=dtype) for name, shape in model_spec.lora_shapes.items()}
    for name in set(model_spec.whole_tensors.values()):
        tensors[name] = torch.empty(model_spec.pretrained.shapes[name])
        model_spec.pretrained.fill(TensorShard.whole(name, tensors[name]))
    return tensors
