"""Holds one module for each `model_type` that runs under Megatron.

A module's `describe(config)` says how its family differs from Llama. Biases, the activation, sliding windows and the
rotary frequencies are read from the transformers model, so a family need not describe them.
"""

import importlib
import pkgutil
from dataclasses import dataclass
from typing import Any

from finetune_worker.common.errors import InvalidStrategy


@dataclass(frozen=True)
class Experts:
    """The mixture-of-experts (MoE) settings of a model."""

    count: int
    per_token: int
    width: int
    # True if the routing weights of a token's chosen experts add up to one.
    normalised: bool
    # These layers have experts. The others have a dense feed-forward block.
    layers: frozenset[int]


@dataclass(frozen=True)
class Architecture:
    """The ways in which a model differs from Llama."""

    query_key_norm: bool = False
    experts: Experts | None = None

    def is_sparse(self, layer: int) -> bool:
        return self.experts is not None and layer in self.experts.layers


def names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__))


def architecture_of(config: Any) -> Architecture:
    if config.model_type not in names():
        raise InvalidStrategy(
            f"strategy.type megatron cannot run {config.model_type} models, only {', '.join(names())}. "
            "Choose another engine, such as fsdp."
        )
    return importlib.import_module(f"{__name__}.{config.model_type}").describe(config)
