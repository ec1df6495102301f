"""Samples completions in batches. Each depends on its prompt and its seed, and not on its neighbours or the device."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from finetune_worker.common import heartbeat
from finetune_worker.inference.base import TokenRequest, Tokens
from finetune_worker.inference.drawing import draw
from finetune_worker.inference.media_forward import StockMedia, media_forward
from finetune_worker.inference.static_batch import StaticBatch, batching_support
from finetune_worker.strategies.base import Setup

if TYPE_CHECKING:
    from finetune_worker.data.media.processor import MediaProcessor

log = logging.getLogger(__name__)

# A token in the cache takes far less memory than one in a training pass, so a batch holds this many times more.
CACHED_PER_MICRO_BATCH_TOKEN = 16


class Sampler:
    """It heeds a request's prompt, media, limit, seed, stop tokens and temperature. Those of a call share the last."""

    def __init__(self, model: Any, setup: Setup, processor: "MediaProcessor | None" = None) -> None:
        self._model, self._device = model, setup.group.device
        self._media = media_forward(model, processor, self._device, setup.dtype) if processor else None
        # A model's own forward pass encodes all the pictures of a batch at once, so it gets no more than in training.
        factor = 1 if isinstance(self._media, StockMedia) else CACHED_PER_MICRO_BATCH_TOKEN
        self._max_tokens = factor * (setup.spec.strategy.micro_batch_tokens or 0)
        model.get_output_embeddings().register_forward_pre_hook(_last_position_only)
        self._uses_cache, self._batches_different_prompts = batching_support(model, self._device, setup.dtype)
        if not self._batches_different_prompts:
            how = "for one prompt at a time" if self._uses_cache else "without a cache"
            log.info("Answers are generated %s, which is slower, as this model would score them differently.", how)

    def sample(self, requests: Sequence[TokenRequest], between_tokens: Callable[[], None]) -> list[Tokens]:
        # Inference mode spares the host work in each operator. Training could not use an item that was encoded in it.
        with torch.no_grad() if self._media else torch.inference_mode():
            return [each for batch in self._batches(requests) for each in self._sample(batch, between_tokens)]

    def _batches(self, requests: Sequence[TokenRequest]) -> Iterator[list[TokenRequest]]:
        batch: list[TokenRequest] = []
        for request in requests:
            width = max(len(each.prompt) + each.max_tokens for each in (*batch, request))
            is_full = (len(batch) + 1) * width > self._max_tokens
            if batch and (is_full or not (self._batches_different_prompts or request.prompt == batch[0].prompt)):
                yield batch
                batch = []
            batch.append(request)
        if batch:
            yield batch

    def _sample(self, requests: list[TokenRequest], between_tokens: Callable[[], None]) -> list[Tokens]:
        prompts, media = [list(each.prompt) for each in requests], [each.media for each in requests]
        decoder = StaticBatch(self._model, prompts, self._device, self._uses_cache, self._media, media)
        completions = [Tokens([], []) for _ in requests]
        unfinished, position = list(range(len(requests))), 0
        while True:
            heartbeat.beat()
            between_tokens()
            tokens, logprobs = _next_tokens(decoder.logits, [requests[index] for index in unfinished], position)
            position += 1
            kept = []
            for row, (index, token, logprob) in enumerate(
                zip(unfinished, tokens.tolist(), logprobs.tolist(), strict=True)
            ):
                completions[index].ids.append(token)
                completions[index].logprobs.append(logprob)
                if token in requests[index].stop_ids:
                    completions[index] = replace(completions[index], finish_reason="stop")
                elif position >= requests[index].max_tokens:
                    completions[index] = replace(completions[index], finish_reason="length")
                else:
                    kept.append(row)
            if not kept:
                return completions
            unfinished = [unfinished[row] for row in kept]
            decoder.advance(tokens, kept)


def _next_tokens(logits: Tensor, requests: list[TokenRequest], position: int) -> tuple[Tensor, Tensor]:
    """Returns a token for each request, and its log-probability."""
    temperature, keys = requests[0].temperature, np.array([request.seed for request in requests], dtype=np.uint64)
    logits = logits.float() / (temperature or 1)
    tokens = draw(logits, keys, position) if temperature else logits.argmax(1)
    return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def _last_position_only(_layer: Any, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    return (inputs[0][:, -1:],) if inputs[0].ndim == 3 else None
