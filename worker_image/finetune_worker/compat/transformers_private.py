"""The private names of transformers that the worker uses, each for want of a public one that does the same."""

import copy
from collections.abc import Callable
from typing import Any

import jinja2
from torch import Tensor
from transformers.utils.chat_template_utils import _compile_jinja_template


def attention_implementation(config: Any) -> str:
    """Returns the name of the attention that a model uses, such as "sdpa". Only the setter is public."""
    return config._attn_implementation


def with_attention(config: Any, implementation: str) -> Any:
    """Returns a copy of a configuration that names another attention. The public setter needs a whole model."""
    copied = copy.deepcopy(config)
    copied._attn_implementation = implementation
    return copied


def compile_chat_template(source: str) -> jinja2.Template:
    """Compiles a chat template with the sandbox, tags, filters and globals that `apply_chat_template` gives it."""
    return _compile_jinja_template(source)


def mark_as_explicit(generation_config: Any) -> None:
    """Clears the flag which says that a generation config was only derived from the model's config.json.

    transformers does not trust a file with that flag. It drops the settings that it does not know, and an older version
    may make the generation config anew from config.json, without the stop tokens that an export adds.
    """
    generation_config._from_model_config = False


def without_derived_mark(settings: dict[str, Any]) -> dict[str, Any]:
    """Does what `mark_as_explicit` does to the parsed JSON of a generation_config.json."""
    return {name: value for name, value in settings.items() if name != "_from_model_config"}


def has_default_cache(model: Any) -> bool:
    """Whether the model generates with the cache that `generate` makes for it, and not with one of its own."""
    return bool(model._supports_default_dynamic_cache())


def media_call_defaults(processor: Any) -> set[str]:
    """Names the settings for pictures and sound that a processor's class passes to its parts at each call.

    Earlier versions of transformers, and processors written for those, keep them only under a private name.
    """
    older = getattr(processor.valid_processor_kwargs, "_defaults", {})
    groups = ("images_kwargs", "audio_kwargs")
    return {name for group in groups for name in (*getattr(processor, group, ()), *older.get(group, ()))}


def has_experts_interface(module_class: Any) -> bool:
    """Whether `use_experts_implementation` has made this class's forward pass, and no subclass has another."""
    return getattr(module_class.forward, "__globals__", {}).get("__name__") == "transformers.integrations.moe"


def activate_experts(stack: Any, rows: Tensor) -> Tensor:
    """Applies a family's activation, with its gate if it has one, to the results of its experts' first projection."""
    return stack._apply_gate(rows) if stack.has_gate else stack.act_fn(rows)


def norm_after_experts(stack: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """Returns the norm that a few families apply to each expert's results. It also takes each row's expert."""
    return stack._apply_post_expert_norm if getattr(stack, "has_post_expert_norm", False) else None
