"""Which layers LoRA adapts, and its initial weights."""

import math
from typing import Any

import numpy as np
import torch
from peft import LoraConfig
from transformers.pytorch_utils import Conv1D

from finetune_api.what import ALL_LINEAR, Lora
from finetune_worker import seeds
from finetune_worker.boxes import Box, Shape
from finetune_worker.errors import InvalidModel

_ROUTERS = {"gate", "router", "shared_expert_gate"}
# Experts keep these two projections in one tensor, so they share an adapter.
_FUSED, _FUSED_PARTS = "gate_up_proj", {"gate_proj", "up_proj"}


def lora_config(lora: Lora, model: Any) -> LoraConfig:
    layers = {name: module for name, module in model.named_modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    projections = [name for name in layers if _is_projection(name)]
    stacks = [
        name
        for name, weight in model.named_parameters()
        if weight.ndim == 3 and "experts" in name and _is_projection(name)
    ]
    chosen = _choose(lora.targets, projections + stacks)
    modules, parameters = [name for name in projections if name in chosen], [name for name in stacks if name in chosen]
    if parameters and lora.dropout:
        raise InvalidModel("lora.dropout cannot apply to experts. Set it to 0, or leave experts out of lora.targets.")
    leaves = {_leaf(name) for name in modules}
    # PEFT would take the short name `gate_proj` to mean the experts too, at twice the rank.
    short = not stacks and modules == [name for name, _ in model.named_modules() if _leaf(name) in leaves]
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=int(lora.alpha) if float(lora.alpha).is_integer() else lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=sorted(leaves) if short else modules,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(layers[name], Conv1D) for name in modules),
    )


def _leaf(name: str) -> str:
    return name.rpartition(".")[2]


def _is_projection(name: str) -> bool:
    parts = name.split(".")
    return any(part.isdigit() for part in parts) and not _ROUTERS & set(parts)


def _choose(targets: list[str], candidates: list[str]) -> set[str]:
    fused = [name for name in candidates if _leaf(name) == _FUSED]
    if fused and ALL_LINEAR not in targets and len(_FUSED_PARTS & set(targets)) == 1:
        raise InvalidModel(
            f"lora.targets needs both gate_proj and up_proj or neither: this model has them as {_FUSED}."
        )
    chosen = set()
    for target in targets:
        matches = [name for name in candidates if target == ALL_LINEAR or f".{name}".endswith(f".{target}")]
        matches += fused if target in _FUSED_PARTS else []
        if not matches:
            known = ", ".join(sorted({_leaf(name) for name in candidates}))
            raise InvalidModel(f"lora.targets: the model has no projection named {target}. It has {known}.")
        chosen.update(matches)
    return chosen


def fill_initial(box: Box, shape: Shape, seed: int) -> None:
    """B is zero. A has PEFT's distribution, with each element drawn from the seed, the name and its place."""
    if ".lora_B." in box.name:
        box.view.zero_()
        return
    rows, columns = (np.arange(start, start + size) for start, size in zip(box.offsets, box.view.shape, strict=True))
    bits = seeds.hash_each(rows[:, None] * shape[1] + columns, seeds.derive("lora", seed, box.name))
    box.view.copy_(torch.from_numpy((bits / 2.0**63 - 1) / math.sqrt(shape[1])))
