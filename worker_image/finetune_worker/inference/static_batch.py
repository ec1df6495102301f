"""Decodes a fixed batch of sequences with the model's own attention and cache, which works for every family."""

import inspect
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from finetune_worker.inference.decoder import agrees


class StaticBatch:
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


@torch.no_grad()
def batching_support(model: Any, device: torch.device, dtype: torch.dtype) -> tuple[bool, bool]:
    """Finds whether the model's cache gives what a plain forward pass gives, and whether it does so with padding."""

    def cache_agrees(prompts: list[list[int]]) -> bool:
        try:
            batch = StaticBatch(model, prompts, device, uses_cache=True)
            batch.advance(torch.tensor([6, 7], device=device), [0, 1])
            batch.advance(torch.tensor([8, 9], device=device), [0])
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception:  # Each family has its own way to refuse a cache, a mask or positions.
            return False
        return agrees(batch.logits, StaticBatch(model, [[*prompts[0], 6, 8]], device, uses_cache=False).logits, dtype)

    uses_cache = cache_agrees([[1, 2, 3], [1, 2, 3]])
    return uses_cache, uses_cache and cache_agrees([[1, 2], [4, 3, 2, 1, 5]])
