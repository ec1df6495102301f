"""Refuses what this engine cannot run exactly, before anything is built."""

import re
from typing import Any

import torch.distributed as dist
from transformers.activations import ACT2FN

from finetune_api.how import Parallelism
from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.megatron.families import Architecture

# The other RoPE types have frequencies that depend on a sequence's length.
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")
_ADAPTABLE = re.compile(
    r"model\.layers\.\d+\.(self_attn\.\w+_proj\.weight|mlp\.\w+_proj\.weight|mlp\.experts\.\w+_proj)"
)
# Megatron fuses each of these groups of projections into one parameter.
_FUSED = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))


def head_size(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def check(setup: Setup, architecture: Architecture) -> None:
    config, degrees = setup.model_spec.config, setup.spec.strategy.parallelism
    if feature := _unsupported_model_feature(config) or _unsupported_customisation(setup.model_spec):
        raise InvalidStrategy(f"strategy.type megatron cannot run {feature}. Choose another engine, such as fsdp.")
    _check_backend(degrees, setup)
    _check_tensor_parallelism(degrees.tensor, config, architecture)
    _check_expert_parallelism(degrees.expert, architecture)
    if degrees.pipeline > config.num_hidden_layers:
        raise InvalidStrategy(
            f"strategy.parallelism.pipeline is {degrees.pipeline}, but the model has only "
            f"{config.num_hidden_layers} layers. Use at most that many stages."
        )


def _unsupported_model_feature(config: Any) -> str | None:
    if (rope_type := config.rope_parameters["rope_type"]) not in _ROPE_TYPES:
        return f"the rope_type {rope_type}, only {', '.join(_ROPE_TYPES)}"
    if ACT2FN[config.hidden_act].state_dict():
        return f"the hidden_act {config.hidden_act}, which has weights of its own"
    return None


def _unsupported_customisation(model_spec: ModelSpec) -> str | None:
    if model_spec.files.trusts_code and "AutoModelForCausalLM" in (getattr(model_spec.config, "auto_map", None) or {}):
        return "a model's own code (model.trustRemoteCode)"
    if others := [name for name in model_spec.updates if not _ADAPTABLE.fullmatch(name)]:
        return f"an adapter on {others[0]}, only on attention and feed-forward projections"
    for name in model_spec.whole_tensors:
        layer, projection, kind = f".{name}".rsplit(".", 2)
        group = next((group for group in _FUSED if projection in group), ())
        if not all(f"{layer[1:]}.{other}.{kind}" in model_spec.trainable for other in group):
            return f"{projection} trained whole (lora.alsoTrain) unless {', '.join(group)} all are, as it fuses them"
    return None


def _check_backend(degrees: Parallelism, setup: Setup) -> None:
    if degrees.pipeline > 1 and setup.group.device.type == "cuda" and dist.get_backend() == "gloo":
        raise InvalidStrategy(
            "strategy.parallelism.pipeline needs a GPU for each rank: ranks that share one use gloo, which cannot "
            "send CUDA tensors from stage to stage. Lower workers.processesPerNode, or set the degree to 1."
        )


def _check_tensor_parallelism(degree: int, config: Any, architecture: Architecture) -> None:
    def obstacle(degree: int) -> str | None:
        heads, groups = config.num_attention_heads, config.num_key_value_heads
        if heads % degree:
            return f"{heads} attention heads"
        # With more ranks than key-value heads, several ranks share each head's rows.
        if groups % degree and (degree % groups or 2 * groups * head_size(config) % degree):
            return f"{groups} key-value heads"
        if config.intermediate_size % degree and not all(map(architecture.is_sparse, range(config.num_hidden_layers))):
            return f"intermediate_size of {config.intermediate_size}"
        return None

    if found := obstacle(degree):
        fitting = [str(other) for other in range(1, config.num_attention_heads + 1) if not obstacle(other)]
        raise InvalidStrategy(
            f"strategy.parallelism.tensor is {degree}, which does not divide the model's {found}. "
            f"Use one of {', '.join(fitting)}."
        )


def _check_expert_parallelism(degree: int, architecture: Architecture) -> None:
    if architecture.experts is None:
        if degree > 1:
            raise InvalidStrategy(
                f"strategy.parallelism.expert is {degree}, but the model has no experts. Set it to 1."
            )
    elif architecture.experts.count % degree:
        raise InvalidStrategy(
            f"strategy.parallelism.expert is {degree}, which does not divide the model's "
            f"{architecture.experts.count} experts. Use a degree that does."
        )
