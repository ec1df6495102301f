"""Compiles a transformers model's decoder layers. All of them share a graph for training, and one for evaluation."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from finetune_worker.common.errors import NotCompilable
from finetune_worker.compat.compiler import compile_whole
from finetune_worker.compat.transformers_private import with_attention
from finetune_worker.models import attention
from finetune_worker.models.compiled import opaque_attention
from finetune_worker.models.compiled.checkpointing import context_function
from finetune_worker.models.compiled.plain_copy import plain_copy
from finetune_worker.models.compiled.region import Call, Region
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.models.nf4 import Nf4Linear
from finetune_worker.models.packing_limits import sliding_windows

# Only packed attention reads these arguments of a layer.
_PACKING = ("sequence_layout", "two_way_blocks")


def compiled_layers(log_prob_model: LogProbModel, longest_sequence: int, checkpointing: str) -> list[Region]:
    """`checkpointing` is the value of strategy.activationCheckpointing, which the compiled graph then carries out."""
    model = log_prob_model.model
    layers = decoder_layers(model)
    _require_compilable(torch.nn.ModuleList(layers), log_prob_model.packing_obstacle)
    config, windows = model.config.get_text_config(), sliding_windows(model, longest_sequence)
    opaque_config = with_attention(config, opaque_attention.IMPLEMENTATION)
    function = compile_whole(_forward_of_layer(context_function(checkpointing, config)))
    return [_Layer(layer, function, config, opaque_config, windows.get(index)) for index, layer in enumerate(layers)]


def _require_compilable(layers: torch.nn.ModuleList, packing_obstacle: str | None) -> None:
    if packing_obstacle:
        raise NotCompilable(f"only packed sequences are compiled, and {packing_obstacle}")
    if not layers:
        raise NotCompilable("the model has no list of layers")
    if any(isinstance(module, Nf4Linear) for module in layers.modules()):
        raise NotCompilable("layers with model.quantization nf4 are not compiled")
    if any("expert" in name for name, _ in layers.named_modules()):
        raise NotCompilable("layers with experts are compiled only under strategy.type megatron")


def _forward_of_layer(contexts: Callable[[], Any] | None) -> Callable[..., Any]:
    def forward_of_layer(layer: torch.nn.Module, hidden: Tensor, args: Any, kwargs: dict[str, Any]) -> Any:
        def run(hidden: Tensor) -> Any:
            return layer(hidden, *args, **kwargs)

        if contexts is not None and torch.is_grad_enabled():
            return checkpoint(run, hidden, use_reentrant=False, context_fn=contexts)
        return run(hidden)

    return forward_of_layer


class _Layer(Region):
    token_dimension = 1

    def __init__(
        self, layer: Any, function: Callable[..., Any], config: Any, opaque_config: Any, window: int | None
    ) -> None:
        super().__init__(layer)
        self._function, self._config = function, config
        self._copies = {training: plain_copy(layer, opaque_config).train(training) for training in (True, False)}
        self._attention = partial(AttentionInterface()[attention.IMPLEMENTATION], None, sliding_window=window)
        self._checkpoints = getattr(layer, "gradient_checkpointing", False)

    def run_by(self, runner: Callable[[Region, Call], Any] | None) -> None:
        super().run_by(runner)
        # Some versions of transformers would put their own checkpoint around the compiled one.
        self.module.gradient_checkpointing = self._checkpoints and not runner

    def eager(self, call: Call) -> Any:
        before, self.module.gradient_checkpointing = self.module.gradient_checkpointing, self._checkpoints
        try:
            return super().eager(call)
        finally:
            self.module.gradient_checkpointing = before

    def plain(self, call: Call) -> Any:
        return plain_copy(self.module, self._config).train(call.training)(*call.inputs, *call.args, **call.kwargs)

    def compiled(self, call: Call) -> Any:
        (hidden,) = call.needing_gradients(torch.is_grad_enabled()).inputs
        packing = {name: value for name, value in call.kwargs.items() if name in _PACKING}
        kwargs = {name: value for name, value in call.kwargs.items() if name not in _PACKING}
        kwargs["attention_ticket"] = opaque_attention.ticket_for(partial(self._attention, **packing), hidden.device)
        return self._function(self._copies[call.training], hidden, call.args, kwargs)
