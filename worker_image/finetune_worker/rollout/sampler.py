"""Samples completions in batches. Each depends on its prompt and its seed, and not on its neighbours or the device."""

import inspect
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from finetune_worker.common import heartbeat
from finetune_worker.inference.base import TokenRequest, Tokens
from finetune_worker.inference.drawing import draw
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.probe import TOLERANCES

log = logging.getLogger(__name__)

# A token in the cache takes far less memory than one in a training pass, so a batch holds this many times more.
CACHED_PER_MICRO_BATCH_TOKEN = 16


class Sampler:
    """It heeds a request's prompt, limit, seed, stop tokens and temperature. One call's requests share the last."""

    def __init__(self, model: Any, setup: Setup) -> None:
        self._model, self._device, self._tolerance = model, setup.group.device, TOLERANCES[setup.dtype][0]
        self._max_tokens = CACHED_PER_MICRO_BATCH_TOKEN * (setup.spec.strategy.micro_batch_tokens or 0)
        model.get_output_embeddings().register_forward_pre_hook(_last_position_only)
        self._uses_cache = self._cache_agrees([[1, 2, 3], [1, 2, 3]])
        self._batches_different_prompts = self._uses_cache and self._cache_agrees([[1, 2], [4, 3, 2, 1, 5]])
        if not self._batches_different_prompts:
            how = "for one prompt at a time" if self._uses_cache else "without a cache"
            log.info("Answers are generated %s, which is slower, as this model would score them differently.", how)

    @torch.no_grad()
    def sample(self, requests: Sequence[TokenRequest], between_tokens: Callable[[], None]) -> list[Tokens]:
        return [completion for batch in self._batches(requests) for completion in self._sample(batch, between_tokens)]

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
        decoder = _Decoder(self._model, [list(each.prompt) for each in requests], self._device, self._uses_cache)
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

    @torch.no_grad()
    def _cache_agrees(self, prompts: list[list[int]]) -> bool:
        """Whether decoding these prompts together with the KV cache gives what a plain forward pass gives."""
        try:
            decoder = _Decoder(self._model, prompts, self._device, uses_cache=True)
            decoder.advance(torch.tensor([6, 7], device=self._device), [0, 1])
            decoder.advance(torch.tensor([8, 9], device=self._device), [0])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # Each family has its own way to refuse a cache, a mask or positions.
            return False
        plain = _Decoder(self._model, [[*prompts[0], 6, 8]], self._device, uses_cache=False)
        gap = decoder.logits.float().log_softmax(1) - plain.logits.float().log_softmax(1)
        return bool(gap.nan_to_num(0, 0, 0).abs().mean() <= self._tolerance and not decoder.logits.isnan().any())


def _next_tokens(logits: Tensor, requests: list[TokenRequest], position: int) -> tuple[Tensor, Tensor]:
    """Returns a token for each request, and its log-probability."""
    temperature, keys = requests[0].temperature, np.array([request.seed for request in requests], dtype=np.uint64)
    logits = logits.float() / (temperature or 1)
    tokens = draw(logits, keys, position) if temperature else logits.argmax(1)
    return tokens, logits.log_softmax(1).gather(1, tokens[:, None])[:, 0]


def _last_position_only(_layer: Any, inputs: tuple[Tensor]) -> tuple[Tensor] | None:
    return (inputs[0][:, -1:],) if inputs[0].ndim == 3 else None


class _Decoder:
    """Holds the logits of each sequence's next token. It prefills a prompt once, however many sequences share it."""

    def __init__(self, model: Any, prompts: list[list[int]], device: torch.device, uses_cache: bool) -> None:
        self._model, self._uses_cache = model, uses_cache
        self._cache: Any = None
        # Earlier versions of transformers have the other name, and so has models' own code.
        self._cache_name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
        distinct = {prompt: index for index, prompt in enumerate(dict.fromkeys(map(tuple, prompts)))}
        left_padded = partial(pad_sequence, batch_first=True, padding_side="left")
        self._ids = left_padded([torch.tensor(prompt) for prompt in distinct]).to(device)
        self._mask = left_padded([torch.ones(len(prompt), dtype=torch.long) for prompt in distinct]).to(device)
        self._is_padded = len(set(map(len, distinct))) > 1
        self._forward(self._ids)
        copies = torch.tensor([distinct[tuple(prompt)] for prompt in prompts], device=device)
        self._keep(copies)
        self.logits: Tensor = self.logits[copies]

    def advance(self, tokens: Tensor, kept: list[int]) -> None:
        """Adds a token to each sequence, and goes on with only the sequences whose indices are `kept`."""
        self._ids, self._mask = torch.cat([self._ids, tokens[:, None]], 1), pad(self._mask, (0, 1), value=1)
        if len(kept) < len(tokens):
            self._keep(torch.tensor(kept, device=tokens.device))
        self._forward(self._ids[:, -1:] if self._uses_cache else self._ids)

    def _keep(self, rows: Tensor) -> None:
        self._ids, self._mask = self._ids[rows], self._mask[rows]
        if self._uses_cache:
            self._cache.reorder_cache(rows)

    def _forward(self, ids: Tensor) -> None:
        options = {self._cache_name: self._cache} if self._uses_cache else {}
        if self._is_padded:
            positions = (self._mask.cumsum(1) - 1).clamp_(min=0)[:, -ids.shape[1] :]
            options |= {"attention_mask": self._mask, "position_ids": positions}
        output = self._model(input_ids=ids, use_cache=self._uses_cache, **options)
        self.logits, self._cache = output.logits[:, -1], output[self._cache_name] if self._uses_cache else None
