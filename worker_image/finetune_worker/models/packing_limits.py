"""Reads from a model's configuration the limits on sequence packing that the probe's short sequences cannot show."""

import sys
from typing import Any

import torch
from transformers import PreTrainedModel

from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.models.towers import language_model

# These settings limit what a token sees, other than by a sliding window. Packed attention supports none of them.
_SPAN_SETTINGS = ("attention_chunk_size", "window_size", "attention_window_size", "index_topk")


def packing_obstacle(model: Any, has_convolution: bool, longest_sequence: int) -> str | None:
    """Says why this model's sequences cannot be packed, or returns None if its configuration allows it."""
    config = model.config.get_text_config()
    # A recurrent layer either has a short convolution in front, or fails the check of the attention interface.
    if has_convolution:
        return "the model has recurrent or convolutional layers"
    # A multimodal class may say no for its encoder alone, whose attention is left as it is.
    own_classes = (each for each in (model, language_model(model)) if isinstance(each, PreTrainedModel))
    if not any(each.is_backend_compatible() for each in own_classes):
        return "the model's attention cannot be replaced"
    for name in _SPAN_SETTINGS:
        span = getattr(config, name, None)
        if isinstance(span, int) and 0 < span < longest_sequence:
            return f"the data has sequences longer than the model's {name} of {span}"
    kinds = set(getattr(config, "layer_types", None) or ()) - {"full_attention"}
    if getattr(config, "sliding_window", None) and (others := kinds - {"sliding_attention"}):
        return f"the model has a sliding window in layers of the kind {min(others)}"
    if hasattr(config, "index_block_size") and kinds:
        return "the model's attention picks blocks of tokens by their place in the batch"
    if fixed_rotary_length(model) < longest_sequence:
        return "the model's rotary embedding depends on the sequence's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "the model's attention is scaled by each token's place in the batch"
    return None


def sliding_windows(model: Any, longest_sequence: int) -> dict[int, int]:
    """Returns the sliding window of each layer that has one, or nothing if no sequence is longer than the window."""
    config = model.config.get_text_config()
    window = getattr(config, "sliding_window", None)
    if not (isinstance(window, int) and 0 < window < longest_sequence):
        return {}
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {layer: window for layer, kind in enumerate(kinds) if kind == "sliding_attention"}


def fixed_rotary_length(model: Any) -> int:
    """Returns the length beyond which the rotary embedding is rescaled, for all the sequences of a micro-batch."""
    config = model.config.get_text_config()
    parameters = getattr(config, "rope_parameters", None) or {}
    lengths = [sys.maxsize]
    # A model may have one set of RoPE parameters for each kind of layer.
    for own in (parameters, *(nested for nested in parameters.values() if isinstance(nested, dict))):
        if any(kind in str(own.get("rope_type")) for kind in ("dynamic", "longrope")):
            lengths += [config.max_position_embeddings, own.get("original_max_position_embeddings") or sys.maxsize]
    return min(lengths)


def splitting_obstacle(model: Any, takes_media: bool, longest_sequence: int) -> str | None:
    """Says why context parallelism cannot split this model's sequences, as far as that is known without running it.

    It needs what packing does: that only attention, which can be replaced, carries anything from token to token.
    """
    if takes_media:
        return "the model takes pictures or sound"
    layers = torch.nn.ModuleList(decoder_layers(model))
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in layers.modules())
    return packing_obstacle(model, convolves, longest_sequence)


def unsplittable(degree: int, obstacle: str) -> InvalidStrategy:
    return InvalidStrategy(
        f"strategy.parallelism.context is {degree}, but sequences cannot be split over ranks, because {obstacle}. "
        "The only degree that works is 1. To save memory, lower data.maxLength."
    )
