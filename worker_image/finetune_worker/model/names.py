"""The names that tensors have in checkpoints, whatever wraps them in memory."""

from collections import defaultdict
from typing import Any

# What PEFT's file has in front of each.
PEFT_PREFIX = "base_model.model."


def tensor_name(parameter_name: str) -> str:
    """A parameter's name as in the plain transformers model, or as in PEFT's file if it belongs to the adapter."""
    if ".lora_" in parameter_name:
        return parameter_name.replace(".default.", ".").removesuffix(".default")
    return parameter_name.replace(".base_layer", "")


def aliases(model: Any) -> list[list[str]]:
    """The names of each tensor. Tied weights have several, and the first is the one that we use."""
    names = defaultdict(list)
    for name, tensor in model.state_dict(keep_vars=True).items():
        names[id(tensor)].append(name)
    return list(names.values())
