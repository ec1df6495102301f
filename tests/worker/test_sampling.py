"""Drawing tokens, and generating in batches."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from finetune_api.how import Strategy
from finetune_worker.common import seeds
from finetune_worker.inference.base import TokenRequest
from finetune_worker.inference.drawing import draw
from finetune_worker.rollout.sampler import Sampler


def test_tokens_are_drawn_as_often_as_they_are_likely_and_each_place_afresh():
    likely = torch.tensor([0.3, 0, 0.05, 0.15, 0.01, 0.09, 0.2, 0.1, 0, 0.1])
    keys = seeds.hash_each(np.arange(40_000), 1)
    first, second = (draw(likely.log().expand(len(keys), -1) + 7, keys, place) for place in (0, 1))
    together = torch.bincount(first * 10 + second, minlength=100).view(10, 10) / len(keys)
    torch.testing.assert_close(together, torch.outer(likely, likely), atol=0.004, rtol=0)
    assert not together[1].any()


@pytest.mark.parametrize(
    ("family", "config", "how"),
    [
        ("llama", {}, None),
        ("mistral", {"sliding_window": 4}, None),
        ("openai-gpt", {"head_dim": None}, "without a cache"),
        ("mamba", {"head_dim": None}, "one prompt at a time"),
    ],
)
def test_an_answer_is_the_same_in_any_batch_and_as_without_a_cache(tiny_model, caplog, family, config, how):
    caplog.set_level("INFO", "finetune_worker")
    model, stops = AutoModelForCausalLM.from_pretrained(tiny_model(family, **config)), frozenset(range(40))
    requests = [TokenRequest(range(50, 52 + index // 3 * 2), 3 + index % 7, index, stops, 1.3) for index in range(12)]

    @torch.no_grad()
    def alone(request):
        ids = list(request.prompt)
        for place in range(request.max_tokens):
            logits = model(torch.tensor([ids]), use_cache=False).logits[:, -1] / 1.3
            ids.append(draw(logits, np.array([request.seed], np.uint64), place).item())
            if ids[-1] in stops:
                break
        return ids[len(request.prompt) :]

    expected = list(map(alone, requests))
    for tokens in (1, 4, 100):
        spec, group = SimpleNamespace(strategy=Strategy(microBatchTokens=tokens)), SimpleNamespace(device="cpu")
        sampler = Sampler(model, SimpleNamespace(spec=spec, group=group, dtype=torch.float32))
        assert [answer.ids for answer in sampler.sample(requests, lambda: None)] == expected
    assert {answer[-1] in stops for answer in expected} == {True, False}
    assert how in caplog.text if how else "slower" not in caplog.text
