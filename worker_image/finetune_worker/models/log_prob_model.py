"""Runs a transformers model on a micro-batch, and gives the log-probability of each target."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune_worker.compat.rope import reset_dynamic_rope
from finetune_worker.compat.transformers_private import attention_implementation
from finetune_worker.data.context_shares import of_all_targets
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.models import attention, lm_head
from finetune_worker.models.logit_transform import UNCHANGED
from finetune_worker.models.media.forward import SplitForward
from finetune_worker.models.media.stock_forward import StockForward


class LogProbModel(torch.nn.Module):
    """Wraps a causal language model, so that its forward pass gives the log-probability of each target.

    It starts with the settings that are right for every model. `probe.enable_fast_paths` turns on the faster ones.
    """

    def __init__(self, model: Any, autocast: torch.dtype | None = None) -> None:
        super().__init__()
        self.model = model
        # This runs the micro-batches of a job with pictures or sound.
        self.media: SplitForward | StockForward | None = None
        self.packs = False
        # Why sequences are not packed, if the probe has found that they cannot be.
        self.packing_obstacle: str | None = None
        # Without packing, sequences up to this length may share a micro-batch, padded to the longest.
        self.pads_up_to = 0
        # Whether the LM head computes its logits in chunks, and returns log-probabilities in their place.
        self.chunks_head = False
        # The model never sees chunked logits, so the head applies the model's scale or cap itself.
        self.logit_transform = UNCHANGED
        # The logits are divided by this, after the model's own scale or cap.
        self.temperature = 1.0
        # If this is set, a chunked head is fused with the cross-entropy, and runs in this precision.
        self.fused_head_dtype: torch.dtype | None = None
        self._autocast = None if autocast == torch.float32 else autocast
        self._default_attention = attention_implementation(model.config.get_text_config())
        self._vocabulary = model.config.get_text_config().vocab_size
        self._batch: MicroBatch | None = None
        # Whether the last forward pass ran the LM head only on the tokens that predict a target.
        self.ran_head_on_targets = False
        self._logprobs_of = lm_head.token_logprobs
        self._dynamic_ropes = [each for each in model.modules() if "dynamic" in str(getattr(each, "rope_type", ""))]
        output_layer = model.get_output_embeddings()
        # The head's `forward` is replaced, since sharded engines have its weight gathered only inside that call.
        self._head_forward, output_layer.forward = output_layer.forward, self._forward_on_targets

    def set_packing(self, packs: bool) -> None:
        self.packs = packs
        attention.use(self.model, attention.IMPLEMENTATION if packs else self._default_attention)

    def forward(self, batch: MicroBatch, with_greedy: bool = False) -> Tensor:
        """Returns each target's log-probability. `with_greedy` adds a column that is 1 for the likeliest token."""
        self._logprobs_of = lm_head.token_logprobs_with_greedy if with_greedy else lm_head.token_logprobs
        own = batch.share or batch
        logits = self.logits(own)
        log_probs = logits.squeeze(1) if self.chunks_head else self._target_logprobs(logits, own.targets)
        return of_all_targets(log_probs, batch)

    def logits(self, batch: MicroBatch) -> Tensor:
        """Returns the model's output for the tokens that predict a target. With `chunks_head`, these are log-probs."""
        packing = {"position_ids": batch.positions[None], "sequence_layout": batch.layout} if self.packs else {}
        ids = batch.ids[None] if self.packs else _pad(batch)
        for rotary in self._dynamic_ropes:
            reset_dynamic_rope(rotary)
        with (
            torch.autocast(batch.ids.device.type, self._autocast, enabled=self._autocast is not None),
            nullcontext() if self.logit_transform == UNCHANGED else self._bypassing_transform(),
            self._arguments(batch, ids) as arguments,
        ):
            self._batch, self._shape, self.ran_head_on_targets = batch, arguments["input_ids"].shape, False
            self._predictors = batch.predictors if self.packs else _padded_predictors(batch, self._shape[1])
            logits = self.model(use_cache=False, **(packing | arguments)).logits.flatten(0, 1)
        return logits if self.ran_head_on_targets else logits.index_select(0, self._predictors)

    def _arguments(self, batch: MicroBatch, ids: Tensor) -> AbstractContextManager[dict[str, Any]]:
        if self.media:
            return self.media.arguments(batch, ids, self.packs)
        assert not batch.media, "The model was built for text alone."
        return nullcontext({"input_ids": ids})

    @contextmanager
    def _bypassing_transform(self) -> Iterator[None]:
        """Keeps the model from scaling or capping the chunked head's log-probabilities, which it takes for logits."""
        log_probs: list[Tensor] = []

        def set_aside(_layer: Any, _inputs: Any, output: Tensor) -> Tensor:
            log_probs.append(output)
            return output.detach().clone()

        def put_back(_model: Any, _inputs: Any, output: Any) -> None:
            output.logits = log_probs.pop()

        # Sharded engines attach their backward work to both modules' outputs, so these hooks go between theirs.
        with (
            self.model.get_output_embeddings().register_forward_hook(set_aside),
            self.model.register_forward_hook(put_back, prepend=True),
        ):
            yield

    def _forward_on_targets(self, hidden: Tensor) -> Tensor:
        assert self._batch is not None
        if hidden.shape[:-1] != self._shape:
            return self._head_forward(hidden)
        hidden, self.ran_head_on_targets = hidden.flatten(0, 1).index_select(0, self._predictors)[None], True
        if not self.chunks_head:
            return self._head_forward(hidden)
        hidden, targets = hidden.squeeze(0), self._batch.targets
        if self.fused_head_dtype and torch.is_grad_enabled() and self._logprobs_of is lm_head.token_logprobs:
            layer = self.model.get_output_embeddings()
            log_probs = lm_head.fused_logprobs(
                hidden, layer, targets, self.fused_head_dtype, self.logit_transform, self.temperature
            )
        else:
            log_probs = lm_head.chunked_logprobs(self._chunk_logprobs, hidden, targets, self._vocabulary)
        # The output is cloned, because FSDP warns of one that is a view.
        return (log_probs if log_probs.ndim == 2 else log_probs[:, None])[None].clone()

    def _chunk_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._target_logprobs(self.logit_transform(self._head_forward(hidden)), targets)

    def _target_logprobs(self, logits: Tensor, targets: Tensor) -> Tensor:
        return self._logprobs_of(lm_head.at_temperature(logits, self.temperature), targets)


def _pad(batch: MicroBatch) -> Tensor:
    """Returns the ids with a row for each sequence. The padding is on the right, so causal attention needs no mask."""
    return pad_sequence(list(batch.ids.split(batch.layout.lengths)), batch_first=True)


def _padded_predictors(batch: MicroBatch, width: int) -> Tensor:
    """Returns the flat indices of the tokens that predict a target, in rows of this width."""
    return batch.owners * width + batch.positions[batch.predictors]
