"""The built-in sampler returns what plain forward passes give, for every kind of model."""

import asyncio
import random
from contextlib import aclosing, closing

import pytest
import torch

from finetune_worker.inference.base import TokenRequest, complete, joined
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.inference.loading import load_model, model_spec_of
from finetune_worker.models.files import ModelFiles
from tests.support.models import VOCABULARY, WHOLE_BLOCKS, save_adapter
from tests.support.sampling import assert_plain, together
from tests.worker.test_families import FAMILIES, OWN_ATTENTION, PACKED

# Beyond its declared context, the table's Llama scores a token differently with any cache than without one.
MODELS = FAMILIES | {"llama": ({}, PACKED), "openai-gpt": ({"head_dim": None}, OWN_ATTENTION)}
ONE_OF_EACH_KIND = ("gemma2", "gpt_oss", "lfm2")


async def arriving_one_by_one(sampler, requests):
    """Each request is made when the one before has its first token."""

    async def rest(stream, first):
        async with aclosing(stream):
            return joined([first, *[piece async for piece in stream]])

    tasks = []
    for request in requests:
        stream = sampler.generate(request)
        tasks.append(asyncio.create_task(rest(stream, await anext(stream))))
    return await asyncio.gather(*tasks)


def mixed_requests():
    rng = random.Random(0)
    prompts = [rng.choices(range(VOCABULARY), k=length) for length in (1, 9, 27, 60)]
    stops = frozenset(range(20))
    return [TokenRequest(prompts[seed % 4], 3 + seed, seed, stops, 1.3, streams=True) for seed in range(7)]


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=() if name in ONE_OF_EACH_KIND else pytest.mark.matrix) for name in MODELS]
)
def test_a_completion_is_the_same_in_any_batch_and_without_a_cache(tiny_model, caplog, family):
    caplog.set_level("INFO", "finetune_worker")
    config, obstacle = MODELS[family]
    folder, requests = tiny_model(family, **config), mixed_requests()
    model = load_model(model_spec_of(ModelFiles(folder, str(folder))), torch.float32, torch.device("cpu"))
    # In the smaller cache, requests have to wait and are prefilled again.
    for cache_tokens, arrive in ((None, together), (None, arriving_one_by_one), (72, together)):
        with closing(BatchingSampler(model, context_length=72, cache_tokens=cache_tokens)) as sampler:
            assert_plain(model, requests, asyncio.run(arrive(sampler, requests)))
    assert ("slower" not in caplog.text) == (obstacle is PACKED)


def test_an_adapter_on_a_quantized_base_is_sampled_as_it_runs(tiny_model, tmp_path):
    base, requests = tiny_model(**WHOLE_BLOCKS), mixed_requests()[:3]
    files = ModelFiles(base, str(base), adapter=ModelFiles(save_adapter(tmp_path, base), "adapter"))
    model = load_model(model_spec_of(files, "nf4"), torch.float32, torch.device("cpu"))
    with closing(BatchingSampler(model, context_length=72)) as sampler:
        assert_plain(model, requests, asyncio.run(together(sampler, requests)))
        assert asyncio.run(complete(sampler, requests[2])).cached_tokens == len(requests[2].prompt) - 1
