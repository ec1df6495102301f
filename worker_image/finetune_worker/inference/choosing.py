"""Chooses the next token of many completions at once, each by the settings of its own request."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from finetune_worker.inference.completion import Completion
from finetune_worker.inference.drawing import draw
from finetune_worker.inference.sampled_model import upload

# Below this temperature decoding is greedy, since dividing by it could overflow.
_COLDEST = 1e-6


class Choice(NamedTuple):
    token: int
    logprob: float
    top_logprobs: dict[int, float]


def choose(logits: Tensor, completions: Sequence[Completion]) -> list[Choice]:
    """Takes a row of logits for each completion, which it may overwrite. It waits for the device once."""
    requests, device = [each.request for each in completions], logits.device
    is_sampled = [request.temperature >= _COLDEST for request in requests]
    temperatures = np.where(is_sampled, [request.temperature for request in requests], 1).clip(max=1 / _COLDEST)
    logits = _adjusted(logits.float(), completions).div_(upload(temperatures, device, np.float32)[:, None])
    logprobs = logits.log_softmax(1)
    tokens = _tokens(logits, completions, is_sampled)[:, None]

    most = min(max(request.top_logprobs for request in requests), logits.shape[1])
    if most:
        tokens = torch.cat([tokens, logprobs.topk(most).indices], 1)
    ids, values = torch.stack([tokens.double(), logprobs.gather(1, tokens).double()]).tolist()
    choices = []
    for request, own_ids, own_values in zip(requests, ids, values, strict=True):
        pairs = list(zip(map(int, own_ids), own_values, strict=True))[: 1 + request.top_logprobs]
        choices.append(Choice(*pairs[0], {token: value for token, value in pairs[1:] if math.isfinite(value)}))
    return choices


def _adjusted(logits: Tensor, completions: Sequence[Completion]) -> Tensor:
    """Adds the biases, and subtracts the penalties of the tokens that were generated so far."""
    changes: list[tuple[int, int, float]] = []
    for row, completion in enumerate(completions):
        request = completion.request
        own = dict(request.logit_bias)
        if request.presence_penalty or request.frequency_penalty:
            for token, count in completion.counts.items():
                own[token] = own.get(token, 0) - request.presence_penalty - count * request.frequency_penalty
        changes += [(row, token, change) for token, change in own.items() if token < logits.shape[1]]
    if changes:
        rows, tokens, amounts = zip(*changes, strict=True)
        logits[upload(rows, logits.device), upload(tokens, logits.device)] += upload(amounts, logits.device, np.float32)
    return logits


def _tokens(logits: Tensor, completions: Sequence[Completion], is_sampled: list[bool]) -> Tensor:
    if not any(is_sampled):
        return logits.argmax(1)
    _truncate(logits, completions)
    keys = np.array([int(each.request.seed) % 2**64 for each in completions], np.uint64)
    drawn = draw(logits, keys, np.array([each.generated for each in completions]))
    return drawn if all(is_sampled) else drawn.where(upload(is_sampled, logits.device, np.bool_), logits.argmax(1))


def _truncate(logits: Tensor, completions: Sequence[Completion]) -> None:
    """Rules out the tokens beyond top_k, and then those beyond top_p. The likeliest token always stays."""
    device, vocabulary = logits.device, logits.shape[1]
    limits = {
        row: (min(request.top_k or vocabulary, vocabulary), request.top_p if request.top_p < 1 else math.inf)
        for row, request in enumerate(each.request for each in completions)
        if request.top_k or request.top_p < 1
    }
    if not limits:
        return
    rows, (top_k, top_p) = upload(list(limits), device), zip(*limits.values(), strict=True)
    ranked, tokens = logits[rows].topk(max(top_k))
    ranked.masked_fill_(torch.arange(max(top_k), device=device) >= upload(top_k, device)[:, None], -torch.inf)
    is_covered = ranked.softmax(1).cumsum(1)[:, :-1] >= upload(top_p, device, np.float32)[:, None]
    ranked[:, 1:].masked_fill_(is_covered, -torch.inf)
    logits[rows] = logits.new_full((len(limits), vocabulary), -torch.inf).scatter_(1, tokens, ranked)
