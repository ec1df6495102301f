"""Patches of transformers' rotary position embedding (RoPE)."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb, rotate_half

from finetune_worker.compat.copied_code import is_same_code
from finetune_worker.compat.patching import replace

_LLAMA_FUNCTIONS = {"apply_rotary_pos_emb": apply_rotary_pos_emb, "rotate_half": rotate_half}


def replace_apply_rotary_pos_emb(model: torch.nn.Module, replacement: Callable[..., Any]) -> None:
    """Replaces `apply_rotary_pos_emb` in the model's family, if the family has Llama's code for it.

    Attention layers call it as a function of the family's Python module, so it is replaced for the whole process.
    The compiler still sees the plain code, which it fuses with its neighbours.
    """

    @wraps(replacement)
    def unless_compiling(*args: Any, **kwargs: Any) -> Any:
        return (apply_rotary_pos_emb if torch.compiler.is_compiling() else replacement)(*args, **kwargs)

    # FSDP gives the model a class of its own.
    modules = (each.__module__ for each in type(model).__mro__)
    family = sys.modules[next(name for name in modules if not name.startswith("torch."))]
    if all(is_same_code(getattr(family, name, None), known) for name, known in _LLAMA_FUNCTIONS.items()):
        replace(family, "apply_rotary_pos_emb", unless_compiling)


def reset_dynamic_rope(rotary: Any) -> None:
    """Returns a dynamic rotary embedding to its original frequencies.

    It would stay scaled for the longest sequence so far, which would change the results of later micro-batches.
    """
    for name in [name for name in vars(rotary) if name.endswith("max_seq_len_cached")]:
        # A model with several kinds of layer has these attributes once for each kind.
        prefix = name.removesuffix("max_seq_len_cached")
        if getattr(rotary, name) > rotary.original_max_seq_len:
            replace(rotary, name, rotary.original_max_seq_len)
            replace(rotary, f"{prefix}inv_freq", getattr(rotary, f"{prefix}original_inv_freq"))
