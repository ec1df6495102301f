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
from tests.support.models import DELTA_NET, EXPERTS, SPECIAL_PATHS, VOCABULARY, WHOLE_BLOCKS, save_adapter
from tests.support.sampling import assert_plain, together

WINDOW, NO_HEAD_SIZE = {"sliding_window": 6}, {"head_dim": None}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 8, "v_head_dim": 6}


def case(family, config, shares_cache, marks=pytest.mark.matrix):
    return pytest.param(family, config, shares_cache, id=family, marks=marks)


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
    prompts = [rng.choices(range(VOCABULARY), k=length) for length in (1, 4, 13, 60)]
    stops = frozenset(range(20))
    return [TokenRequest(prompts[seed % 4], 3 + seed, seed, stops, 1.3, streams=True) for seed in range(7)]


@pytest.mark.parametrize(
    ("family", "config", "shares_cache"),
    [
        case("gemma2", SPECIAL_PATHS["soft-caps"][1] | WINDOW, True, marks=()),
        case("gpt_oss", SPECIAL_PATHS["sinks"][1], True, marks=()),
        case("lfm2", SPECIAL_PATHS["padded"][1], False, marks=()),
        case("llama", {}, True),
        case("mistral", WINDOW, True),
        case("gemma3_text", WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}, True),
        case("qwen3_moe", EXPERTS, True),
        case("cohere", {"logit_scale": 0.3}, True),
        case("deepseek_v3", LATENT | NO_HEAD_SIZE | {"num_key_value_heads": 4}, True),
        case("gpt2", NO_HEAD_SIZE, True),
        case("bloom", NO_HEAD_SIZE, False),
        case("openai-gpt", NO_HEAD_SIZE, False),
        case("mamba", NO_HEAD_SIZE, False),
        case("qwen3_5_text", DELTA_NET, False),
        case("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 16}, False),
    ],
)
def test_a_completion_is_the_same_in_any_batch_and_without_a_cache(tiny_model, caplog, family, config, shares_cache):
    caplog.set_level("INFO", "finetune_worker")
    folder, requests = tiny_model(family, **config), mixed_requests()
    model = load_model(model_spec_of(ModelFiles(folder, str(folder))), torch.float32, torch.device("cpu"))
    # In the smaller cache, requests have to wait and are prefilled again.
    for cache_tokens, arrive in ((None, together), (None, arriving_one_by_one), (72, together)):
        with closing(BatchingSampler(model, context_length=72, cache_tokens=cache_tokens)) as sampler:
            assert_plain(model, requests, asyncio.run(arrive(sampler, requests)))
    assert ("slower" not in caplog.text) == shares_cache


def test_an_adapter_on_a_quantized_base_is_sampled_as_it_runs(tiny_model, tmp_path):
    base, requests = tiny_model(**WHOLE_BLOCKS), mixed_requests()[:3]
    files = ModelFiles(base, str(base), adapter=ModelFiles(save_adapter(tmp_path, base), "adapter"))
    model = load_model(model_spec_of(files, "nf4"), torch.float32, torch.device("cpu"))
    with closing(BatchingSampler(model, context_length=72)) as sampler:
        assert_plain(model, requests, asyncio.run(together(sampler, requests)))
        assert asyncio.run(complete(sampler, requests[2])).cached_tokens == len(requests[2].prompt) - 1
