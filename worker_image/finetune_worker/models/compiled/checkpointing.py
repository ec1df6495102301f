"""Activation checkpointing inside a compiled layer: a policy tells the compiler which results to keep."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import CheckpointPolicy, create_selective_checkpoint_contexts

aten = torch.ops.aten


def context_function(checkpointing: str, config: Any) -> Callable[[], Any] | None:
    """Returns a checkpoint's `context_fn` for a value of strategy.activationCheckpointing, or None if it needs none."""
    if checkpointing not in ("selective", "full"):
        return None
    keeps_products = checkpointing == "selective"
    # The compiler cannot see that attention draws a mask, which a second run would draw differently.
    has_dropout = any(rate and "drop" in name and "att" in name for name, rate in vars(config).items())
    contexts: Any = partial(_contexts, keeps_products, keeps_products or has_dropout)
    # Without a name for the policy, torch would not cache the graph.
    contexts.cache_hash = f"products and attention: {contexts.args}"
    return contexts


def _contexts(keeps_products: bool, keeps_attention: bool) -> Any:
    follows_attention = False

    def policy(_context: Any, operator: Any, *_args: Any, **_kwargs: Any) -> CheckpointPolicy:
        nonlocal follows_attention
        is_attention = operator is torch.ops.finetune.attend.default
        # As in `kept_projections`, attention's output projection is computed again. An addition comes after it.
        follows_attention = is_attention or (follows_attention and operator is not aten.add.Tensor)
        is_kept_product = operator in (aten.mm.default, aten.addmm.default) and not follows_attention
        is_kept = keeps_attention if is_attention else keeps_products and is_kept_product
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
