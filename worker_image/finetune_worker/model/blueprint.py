"""The model as every engine sees it: named tensors with shapes and initial values, and no storage of their own."""

import copy
from typing import Any

import torch
from accelerate import init_empty_weights
from peft import inject_adapter_in_model
from transformers import AutoModelForCausalLM

from finetune_api.spec import Spec
from finetune_worker.boxes import Box, Shape
from finetune_worker.errors import InvalidModel
from finetune_worker.model import lora, merge
from finetune_worker.model.files import ModelFiles
from finetune_worker.model.settings import load_config, loading
from finetune_worker.model.weights import PretrainedWeights


def tensor_name(parameter_name: str) -> str:
    """A parameter's name as in the plain transformers model, or as in PEFT's file if it belongs to the adapter."""
    if ".lora_" in parameter_name:
        return parameter_name.replace(".default.", ".")
    return parameter_name.replace(".base_layer", "")


class Blueprint:
    def __init__(self, spec: Spec, files: ModelFiles) -> None:
        self.files = files
        self.config = load_config(files)
        self._seed = spec.training.seed
        model = self._empty_model()
        self.pretrained = PretrainedWeights(files, model)
        self.lora = lora.lora_config(spec.lora, model) if spec.lora else None
        self._unused: Any = self._adapted(model)
        self.updates = merge.updates_in(model)
        if spec.output.merge:
            # Now, and not when training is over.
            merge.require_mergeable(self.updates)
        self.trainable: dict[str, Shape] = {
            tensor_name(name): tuple(weight.shape) for name, weight in model.named_parameters() if weight.requires_grad
        }

    def fill(self, box: Box) -> None:
        """Writes the initial values of a part of any tensor, trainable or frozen."""
        if box.name in self.pretrained.pieces:
            self.pretrained.fill(box)
        else:
            lora.fill_initial(box, self.trainable[box.name], self._seed)

    def skeleton(self, frozen_dtype: torch.dtype, checkpoint_activations: bool) -> Any:
        """The transformers model with its adapter. Parameters are on the meta device, trainable ones in fp32.

        Buffers are real, on the CPU.
        """
        model, self._unused = self._unused or self._adapted(self._empty_model()), None
        for weight in model.parameters():
            weight.data = weight.data.to(torch.float32 if weight.requires_grad else frozen_dtype)
        for name, buffer in model.named_buffers():
            if tensor_name(name) in self.pretrained.pieces:
                self.fill(Box.whole(tensor_name(name), buffer))
        if checkpoint_activations:
            if not model.supports_gradient_checkpointing:
                raise InvalidModel(
                    f"{self.config.model_type} models cannot use strategy.activationCheckpointing: full."
                )
            model.gradient_checkpointing_enable({"use_reentrant": False})
        return model.train()

    def _empty_model(self) -> Any:
        with loading(self.files, "architecture"), init_empty_weights(include_buffers=False):
            model = AutoModelForCausalLM.from_config(copy.deepcopy(self.config), dtype=torch.float32)
        # Moving a parameter to the meta device makes a new one, which unties it.
        model.tie_weights()
        return model

    def _adapted(self, model: Any) -> Any:
        if self.lora:
            with init_empty_weights(include_buffers=False):
                inject_adapter_in_model(copy.deepcopy(self.lora), model)
        return model


def allocate(model: torch.nn.Module, device: torch.device) -> None:
    """Gives a skeleton's parameters empty storage. Unlike `to_empty`, it keeps ties and the buffers' values."""
    for weight in model.parameters():
        stored = torch.nn.Parameter(torch.empty_like(weight, device=device), weight.requires_grad)
        torch.utils.swap_tensors(weight, stored)
    model.to(device)


def layers_of(model: Any) -> list[Any]:
    """The transformer blocks, which are the units that sharded engines gather one at a time."""
    stacks = [module for module in model.modules() if isinstance(module, torch.nn.ModuleList)]
    return list(max(stacks, key=lambda stack: sum(weight.numel() for weight in stack.parameters()), default=[]))
