"""The built-in sampler: its requests' settings, its cache, its weights, and what goes wrong."""

import asyncio
import copy
import gc
import random
import threading
from contextlib import ExitStack, aclosing, closing
from dataclasses import replace

import pytest
import torch
from peft import PeftModel
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM

from finetune_worker.inference.base import RequestRefused, TokenRequest, complete, joined
from finetune_worker.inference.batching import BatchingSampler
from tests.support.models import SPECIAL_PATHS, VOCABULARY, save_adapter
from tests.support.sampling import assert_plain, together
from tests.support.waiting import wait_for

CONTEXT = 2048
PROMPT = list(range(30, 50))
REQUEST = TokenRequest(PROMPT, 6, seed=1)


class Passes:
    """Records how many tokens each forward pass has, and runs `before` ahead of it."""

    def __init__(self, model):
        self.sizes, self.before = [], lambda size: None

        def record(_layer, inputs):
            self.before(inputs[0].numel())
            self.sizes.append(inputs[0].numel())

        model.get_input_embeddings().register_forward_pre_hook(record)


@pytest.fixture
def model(request, tiny_model):
    config = SPECIAL_PATHS["padded"][1] if (family := getattr(request, "param", "llama")) == "lfm2" else {}
    return AutoModelForCausalLM.from_pretrained(tiny_model(family, **config))


under_both_decoders = pytest.mark.parametrize("model", ["llama", "lfm2"], indirect=True)


@pytest.fixture
def passes(model):
    return Passes(model)


@pytest.fixture
def start(model, passes):
    with ExitStack() as samplers:

        def started(model=model, **options):
            sampler = samplers.enter_context(closing(BatchingSampler(model, context_length=CONTEXT, **options)))
            passes.sizes.clear()
            return sampler

        yield started


def run(awaitable):
    return asyncio.run(asyncio.wait_for(awaitable, 300))


def test_each_request_in_a_batch_keeps_its_own_settings(model, start):
    settings = [
        {"temperature": 0, "top_logprobs": 2},
        {"temperature": 0.6, "top_logprobs": 5, "streams": True},
        {"top_k": 3},
        {"top_p": 0.2},
        {"top_p": 0},
        {"top_k": 9, "top_p": 0.5, "temperature": 2.0},
        {"top_k": 10**6},
        {"temperature": 0, "logit_bias": {7: 6.0, 9: 5.0}, "frequency_penalty": 0.8},
        {"logit_bias": {7: 8.0}, "presence_penalty": 2.0},
        {"seed": -1},
        {"seed": 2**70 + 3, "max_tokens": 1},
        {"logit_bias": {9: 100.0}, "stop_ids": frozenset([9])},
    ]
    requests = [replace(REQUEST, **{"seed": index, **own}) for index, own in enumerate(settings)]
    assert_plain(model, requests, run(together(start(), requests)))


@under_both_decoders
def test_a_group_prefills_its_prompt_once_and_decodes_together(start, passes):
    completions = run(together(start(), [replace(REQUEST, seed=seed) for seed in range(8)]))
    assert len(passes.sizes) == REQUEST.max_tokens
    assert passes.sizes[0] < len(PROMPT) + 8
    assert completions[0].cached_tokens == 0
    assert all(each.cached_tokens >= len(PROMPT) - 1 for each in completions[1:])


def test_a_later_turn_reuses_the_prompt_and_the_tokens_of_an_earlier_one(model, start, passes):
    sampler = start()
    first = run(complete(sampler, REQUEST))
    later = replace(REQUEST, prompt=[*PROMPT, *first.ids, 1, 2, 3])
    passes.sizes.clear()
    second = run(complete(sampler, later))
    # A completion's last token has not been through the model.
    assert (second.cached_tokens, passes.sizes[0]) == (len(PROMPT) + len(first.ids) - 1, 4)
    assert_plain(model, [later], [second])


def test_a_long_prompt_is_prefilled_in_chunks_beside_a_request_that_goes_on(model, start, passes):
    long = TokenRequest(random.Random(0).choices(range(VOCABULARY), k=1300), 2, seed=2)
    requests = [REQUEST, long, replace(long, seed=3)]
    completions = run(together(start(), requests))
    assert passes.sizes == [512, 1 + 512, 1 + 296 + 1, 3, 1, 1]
    assert_plain(model, requests, completions)


def test_512_sessions_take_turns_in_a_cache_that_holds_few_of_them(model, start):
    async def session(sampler, number):
        first = TokenRequest([*PROMPT[:4], *divmod(number, 256)], 2, seed=number)
        answer = await complete(sampler, first)
        second = replace(first, prompt=[*first.prompt, *answer.ids, 5])
        return second, await complete(sampler, second)

    async def sessions(sampler):
        return await asyncio.gather(*(session(sampler, number) for number in range(512)))

    requests, completions = zip(*run(sessions(start(cache_tokens=400)))[::16], strict=True)
    assert_plain(model, requests, completions)


def test_a_request_ends_where_the_cache_does_and_a_longer_prompt_is_refused(model, start):
    sampler = start(cache_tokens=len(PROMPT) + 2)
    cut, refused = run(together(sampler, [REQUEST, replace(REQUEST, prompt=PROMPT * 2)], return_exceptions=True))
    assert_plain(model, [replace(REQUEST, max_tokens=3)], [cut])
    assert isinstance(refused, RequestRefused)
    assert "memory for 22 tokens" in str(refused)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"prompt": []}, "no tokens"),
        ({"prompt": [1, VOCABULARY]}, "token id 263, but ids go from 0 to 262"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": [1.5]}, "token id 1.5"),
        ({"logit_bias": {VOCABULARY: 1.0}}, "logit_bias has the token id 263"),
        ({"max_tokens": CONTEXT}, "maximum context length is 2048 tokens"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"model": "other"}, "no weights named other"),
    ],
)
def test_a_bad_request_is_refused_and_harms_no_other(model, start, fault, message):
    refused, served = run(together(start(), [replace(REQUEST, **fault), REQUEST], return_exceptions=True))
    assert isinstance(refused, RequestRefused)
    assert message in str(refused)
    assert_plain(model, [REQUEST], [served])


def hold_pass(passes, number):
    """Makes the sampler wait ahead of that pass, until the returned event is set."""
    release = threading.Event()
    passes.before = lambda size: len(passes.sizes) < number or release.wait(300)
    return release


@under_both_decoders
def test_closing_a_stream_ends_its_generation(start, passes):
    async def abandon(sampler):
        release = hold_pass(passes, 1)
        async with aclosing(sampler.generate(replace(REQUEST, max_tokens=1000, streams=True))) as stream:
            await anext(stream)
        release.set()
        await complete(sampler, TokenRequest([1], 50, seed=0))

    run(abandon(start()))
    assert sum(passes.sizes) <= len(PROMPT) + 1 + 50


def test_a_request_whose_event_loop_has_closed_does_not_stop_the_sampler(model, start, passes):
    sampler, release, loop = start(), hold_pass(passes, 1), asyncio.new_event_loop()
    stream = sampler.generate(replace(REQUEST, streams=True))
    loop.run_until_complete(anext(stream))
    loop.close()
    release.set()
    assert_plain(model, [REQUEST], [run(complete(sampler, REQUEST))])


@under_both_decoders
def test_an_error_in_a_pass_reaches_its_callers_and_later_requests_are_served(model, start, passes):
    sampler = start()
    passes.before = lambda size: 1 / (2 - len(passes.sizes))
    errors = run(together(sampler, [REQUEST, replace(REQUEST, seed=2)], return_exceptions=True))
    assert [type(error) for error in errors] == [ZeroDivisionError] * 2
    passes.before = lambda size: None
    assert_plain(model, [REQUEST], [run(complete(sampler, REQUEST))])


def test_a_pass_that_is_stuck_fails_its_callers(start, passes):
    sampler, released = start(), threading.Event()
    sampler.fail_when_stuck(1)
    passes.before = lambda size: released.wait()
    with pytest.raises(TimeoutError, match="has not ended within 1 s"):
        run(complete(sampler, REQUEST))
    released.set()


@under_both_decoders
def test_passes_that_run_out_of_memory_are_made_smaller(model, start, passes):
    def allow(most):
        def check(size):
            if size > most:
                raise torch.OutOfMemoryError

        passes.before = check

    sampler, requests = start(), [TokenRequest([seed] * 9, 3, seed) for seed in range(6)]
    allow(20)
    assert_plain(model, requests, run(together(sampler, requests)))
    allow(0)
    with pytest.raises(torch.OutOfMemoryError):
        run(complete(sampler, REQUEST))


def changed(model, factor):
    """A copy with another embedding, which the head is tied to, and the tensors that differ."""
    other = copy.deepcopy(model)
    other.get_input_embeddings().weight.data *= factor
    return other, {"model.embed_tokens.weight": other.get_input_embeddings().weight}


@under_both_decoders
def test_named_weights_serve_their_requests_only_and_share_no_cache(model, start):
    sampler, (other, tensors), named = start(), changed(model, 2), replace(REQUEST, model="other")
    sampler.add_weights("other", tensors)
    sampler.add_weights("broken", changed(model, torch.nan)[1])
    requests = [replace(REQUEST, model="broken"), named, REQUEST]
    broken, of_other, of_own = run(together(sampler, requests, return_exceptions=True))
    assert isinstance(broken, FloatingPointError)
    assert_plain(other, [named], [of_other])
    assert_plain(model, [REQUEST], [of_own])

    third, tensors = changed(model, 3)
    sampler.add_weights("other", tensors)
    assert_plain(third, [named], [run(complete(sampler, named))])
    sampler.remove_weights("other")
    with pytest.raises(RequestRefused):
        run(complete(sampler, named))


@under_both_decoders
def test_removed_weights_are_freed_without_a_further_request(model, start):
    sampler, embedding = start(), torch.ones(VOCABULARY, 32)
    sampler.add_weights("other", {"model.embed_tokens.weight": embedding})
    storage = StorageWeakRef(embedding.untyped_storage())
    del embedding
    run(complete(sampler, replace(REQUEST, model="other")))
    assert not storage.expired()
    sampler.remove_weights("other")
    wait_for(storage.expired, "the weights to be freed", interval=0.01)


def test_weights_that_do_not_fit_the_model_are_refused(start):
    sampler = start()
    with pytest.raises(ValueError, match="no tensor named norm"):
        sampler.add_weights("other", {"norm": torch.ones(32)})
    with pytest.raises(ValueError, match=r"shape \[3\], and the model needs \[32\]"):
        sampler.add_weights("other", {"model.norm.weight": torch.ones(3)})


@under_both_decoders
def test_after_an_update_a_request_under_way_goes_on_under_the_new_weights(model, start, passes):
    sampler, old = start(), copy.deepcopy(model)
    request = replace(REQUEST, max_tokens=1000, temperature=0, streams=True)
    updated = threading.Event()
    # The request must outlast the update, however late that comes.
    passes.before = lambda size: updated.wait(0.05)

    async def generate():
        async with aclosing(sampler.generate(request)) as stream:
            pieces = [await anext(stream)]
            with sampler.updating():
                model.get_input_embeddings().weight.data *= -2
                before = len(passes.sizes)
                updated.set()
            pieces += [await anext(stream) for _ in range(before + 3)]
        return (replace(joined(part), finish_reason="length") for part in (pieces[:before], pieces[before:]))

    earlier, later = run(generate())
    assert_plain(old, [replace(request, max_tokens=len(earlier.ids))], [earlier])
    assert_plain(model, [replace(request, prompt=[*PROMPT, *earlier.ids], max_tokens=4)], [later])
    assert_plain(model, [REQUEST], [run(complete(sampler, REQUEST))])


def large_tensors():
    return sum(type(each) is torch.Tensor and each.shape[:1] == (12346,) for each in gc.get_objects())


def test_sleep_frees_the_cache_and_holds_requests_until_waking(model, start, passes):
    sampler = start(cache_tokens=12345)
    run(complete(sampler, REQUEST))
    assert large_tensors() == 4
    sampler.sleep()
    assert large_tensors() == 0

    async def ask():
        passes.sizes.clear()
        asking = asyncio.create_task(complete(sampler, REQUEST))
        await asyncio.sleep(0)
        with sampler.updating():
            assert not passes.sizes
        sampler.wake()
        return await asking

    assert_plain(model, [REQUEST], [run(ask())])


def test_closing_fails_the_requests_that_wait_and_those_that_come_later(start):
    async def ask(sampler):
        sampler.sleep()
        waiting = asyncio.create_task(complete(sampler, REQUEST))
        await asyncio.sleep(0)
        sampler.close()
        return await asyncio.gather(waiting, complete(sampler, REQUEST), return_exceptions=True)

    assert [str(error) for error in run(ask(start()))] == ["The sampler has been closed."] * 2


def test_a_peft_model_and_the_global_generator_are_left_as_they_were(model, start, tiny_model, tmp_path):
    adapted = PeftModel.from_pretrained(model, save_adapter(tmp_path, tiny_model()))
    ids, state = torch.tensor([PROMPT]), torch.get_rng_state()
    logits = adapted(ids).logits
    assert_plain(adapted, [REQUEST], [run(complete(start(adapted), REQUEST))])
    assert adapted(ids).logits.equal(logits)
    assert torch.get_rng_state().equal(state)
