"""What a sampler has to return, by one plain forward pass for each token."""

import asyncio

import numpy as np
import pytest
import torch

from finetune_worker.inference.base import Tokens, complete
from finetune_worker.inference.drawing import draw


@torch.no_grad()
def plain_completion(model, request):
    ids, logprobs, tops = [], [], []
    while len(ids) < request.max_tokens and not (ids and ids[-1] in request.stop_ids):
        given = torch.tensor([[*request.prompt, *ids]], device=model.device)
        logits = model(given, use_cache=False).logits[0, -1].float().cpu()
        for token, bias in request.logit_bias.items():
            logits[token] += bias
        for token in set(ids):
            logits[token] -= request.presence_penalty + request.frequency_penalty * ids.count(token)
        logits /= request.temperature or 1
        key = np.array([request.seed % 2**64], np.uint64)
        token = draw(_truncated(logits, request)[None], key, len(ids)) if request.temperature else logits.argmax()
        ids.append(token.item())
        logprobs.append(logits.log_softmax(0)[ids[-1]].item())
        if request.top_logprobs:
            values, tokens = logits.log_softmax(0).topk(request.top_logprobs)
            tops.append(dict(zip(tokens.tolist(), values.tolist(), strict=True)))
    return Tokens(ids, logprobs, tops, "stop" if ids[-1] in request.stop_ids else "length")


def _truncated(logits, request):
    ranked = logits.argsort(descending=True)[: request.top_k or None]
    if request.top_p < 1:
        ranked = ranked[: 1 + int((logits[ranked].softmax(0).cumsum(0) < request.top_p).sum())]
    return torch.full_like(logits, -torch.inf).index_copy_(0, ranked, logits[ranked])


def assert_plain(model, requests, completions):
    for request, completion in zip(requests, completions, strict=True):
        expected = plain_completion(model, request)
        assert (completion.ids, completion.finish_reason) == (expected.ids, expected.finish_reason)
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert completion.top_logprobs == [pytest.approx(top, abs=1e-4) for top in expected.top_logprobs]


async def together(sampler, requests, return_exceptions=False):
    """Has all the requests arrive before the sampler's next forward pass. It starts from an empty cache."""
    with sampler.updating():
        results = asyncio.gather(*(complete(sampler, each) for each in requests), return_exceptions=return_exceptions)
        await asyncio.sleep(0)
    return await results
