"""What `finetune serve` answers about pictures and clips is what transformers generates."""

import asyncio
import shutil
from contextlib import closing
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoProcessor

from finetune_worker.commands.chat import open_base
from finetune_worker.commands.served_models import open_models
from finetune_worker.commands.served_source import ServeOptions
from finetune_worker.inference import decoder, media_forward, slotted_decoder, static_batch
from finetune_worker.inference.base import PromptMedia, TokenRequest, complete
from finetune_worker.inference.batching import BatchingSampler
from finetune_worker.models.media.families.base import Family
from tests.support.cases import first_of_kind, in_matrix
from tests.support.media_inputs import stock_model, stock_processor
from tests.support.media_models import FAMILIES, kind_of
from tests.support.media_rows import media_bytes
from tests.support.real_model import skip_unless_the_hub_has
from tests.support.related_families import RELATIVES, save_relative
from tests.support.served_media import (
    as_openai,
    client_of,
    conversations,
    generated_answers,
    greedy_reply,
    served_answers,
    tokens_of,
)

SLOWER = "Requests share no cache"


def cases(*first):
    return [(first_of_kind if family in first else in_matrix)(family, id=family) for family in FAMILIES]


async def at_once(sampler, requests):
    """The sampler's first step has all the requests. Gives the completion or the error of each."""
    sampler.sleep()
    answers = asyncio.gather(*(complete(sampler, each) for each in requests), return_exceptions=True)
    # This comes after the first turn of each request's task, in which it reaches the sampler.
    asyncio.get_running_loop().call_soon(sampler.wake)
    return await answers


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="module")
def family_case(tiny_media_model, folder):
    """Gives a family's model, some conversations, and transformers' answers to those."""

    @cache
    def get(family):
        model, chats = tiny_media_model(family), conversations(folder, kind_of(family))
        expected = generated_answers(stock_model(model), stock_processor(model), chats, folder)
        (prompt, _, logprobs), (alike_prompt, _, alike_logprobs) = expected[:2]
        assert (prompt == alike_prompt, logprobs.expected == alike_logprobs) == (True, False)
        return model, chats, expected

    return get


@pytest.mark.parametrize("chunk", [first_of_kind(3, id="cut"), in_matrix(512, id="whole")])
@pytest.mark.parametrize("family", cases("gemma3", "qwen3_vl", "qwen2_audio"))
def test_concurrent_requests_get_transformers_answers_however_their_prompts_are_cut(
    family_case, folder, monkeypatch, caplog, family, chunk
):
    caplog.set_level("INFO")
    monkeypatch.setitem(decoder._PREFILL_TOKENS, "cpu", chunk)
    model, chats, expected = family_case(family)
    assert served_answers(model, chats, folder) == {model.name: expected}
    assert SLOWER not in caplog.text


@pytest.mark.parametrize("has_seam", [True, False], ids=["own-attention", "own-forward"])
@pytest.mark.parametrize("family", cases("qwen3_vl"))
def test_so_do_those_to_a_model_that_needs_the_slower_decoder(
    family_case, folder, monkeypatch, caplog, family, has_seam
):
    caplog.set_level("INFO")
    if has_seam:
        monkeypatch.setattr(slotted_decoder, "packing_obstacle", lambda *_: "it is a test")
    else:
        monkeypatch.setattr(media_forward, "family_of", lambda _: None)
    model, chats, expected = family_case(family)
    assert served_answers(model, chats, folder) == {model.name: expected}
    assert SLOWER in caplog.text


@pytest.mark.matrix
@pytest.mark.parametrize("name", RELATIVES)
def test_so_do_those_to_related_families(tiny_media_model, folder, tmp_path, name):
    model, chats = save_relative(tmp_path / name, name, tiny_media_model), conversations(folder, "image")
    processor = stock_processor(tiny_media_model(RELATIVES[name][0]) if name.startswith("qwen") else model)
    assert served_answers(model, chats, folder) == {
        name: generated_answers(stock_model(model), processor, chats, folder)
    }


def test_text_keeps_the_shared_cache_where_pictures_need_the_models_own_forward_pass(
    tiny_media_model, folder, tmp_path
):
    base, chats = save_relative(tmp_path / "next", "llava_next", tiny_media_model), conversations(folder, "image")
    processor, chats = stock_processor(base), [chats[0], chats[3], chats[3]]
    expected = {"base": generated_answers(stock_model(base), processor, chats, folder)}
    adapted = get_peft_model(stock_model(base), LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "tuned")
    expected["tuned"] = generated_answers(adapted, processor, chats, folder)

    async def ask(models):
        async with client_of(models) as client:
            return {
                name: [await greedy_reply(client, name, as_openai(chat, folder)) for chat in chats] for name in models
            }

    with open_models(str(tmp_path / "tuned")) as models:
        replies = asyncio.run(ask(models))
    assert {name: list(map(tokens_of, own)) for name, own in replies.items()} == expected
    usage = replies["tuned"][-1].usage
    assert usage.prompt_tokens_details.cached_tokens == usage.prompt_tokens - 1


@pytest.mark.matrix
def test_a_real_model_from_the_hub_describes_a_picture_as_in_transformers(tmp_path):
    skip_unless_the_hub_has(name := "HuggingFaceTB/SmolVLM-256M-Instruct")
    # A wide picture has the fewest tiles.
    Image.new("RGB", (400, 80), "red").save(tmp_path / "red.png")
    parts = [{"type": "image", "path": "red.png"}, {"type": "text", "text": "What colour is this?"}]
    chats, processor = [[{"role": "user", "content": parts}]], AutoProcessor.from_pretrained(name)
    (served,) = served_answers(name, chats, tmp_path)[name]
    assert [served] == generated_answers(stock_model(name), processor, chats, tmp_path)
    assert "red" in processor.tokenizer.decode(served[1]).lower()


def test_a_text_that_spells_a_placeholder_does_not_spoil_a_request_with_a_picture(family_case, monkeypatch):
    monkeypatch.setattr(media_forward, "family_of", lambda _: None)
    model, _, expected = family_case("gemma3")

    async def ask(served):
        (prompt, answer, _), processor = expected[0], served.chat.processor
        item = processor.prepare("image", media_bytes("image", 0))
        media = PromptMedia(processor.spans(np.array(prompt), [item]), lambda _: {item.key: item})
        requests = [TokenRequest(prompt, len(answer), 0, temperature=0, media=each) for each in (media, None)]
        return await at_once(served.sampler, requests)

    with open_models(str(model)) as models:
        with_picture, without = asyncio.run(ask(models[model.name]))
    assert (with_picture.ids, with_picture.logprobs) == expected[0][1:]
    assert without.logprobs != expected[0][2]


@pytest.mark.parametrize("family", cases("gemma3"))
def test_a_model_without_a_cache_sees_its_media_at_each_token(family_case, folder, monkeypatch, family):
    monkeypatch.setattr(slotted_decoder, "packing_obstacle", lambda *_: "it is a test")
    monkeypatch.setattr(static_batch, "agrees", lambda *_: False)
    model, chats, expected = family_case(family)
    assert served_answers(model, chats, folder) == {model.name: expected}


def test_a_picture_that_is_sent_again_is_not_encoded_again_and_no_other_is_taken_for_it(
    family_case, folder, monkeypatch
):
    (model, chats, expected), encoded, encode = family_case("qwen3_vl"), [], Family.encode_alone
    monkeypatch.setattr(Family, "encode_alone", lambda *arguments: encoded.append(1) or encode(*arguments))

    async def ask(models):
        seen = []
        async with client_of(models) as client:
            for index in (0, 1, 2, 5, 0):
                reply = await greedy_reply(client, model.name, as_openai(chats[index], folder))
                assert tokens_of(reply) == expected[index]
                seen.append((reply.usage.prompt_tokens_details.cached_tokens, len(encoded)))
        return seen

    with open_models(str(model)) as models:
        cached, counts = zip(*asyncio.run(ask(models)), strict=True)
        around = models[model.name].chat.tokenizer("<|vision_start|><|vision_end|>").input_ids
    assert counts == (1, 2, 2, 3, 3)
    prompt = expected[0][0]
    before, through = (prompt.index(token) + 1 for token in around)
    assert (cached[1], cached[2], cached[4]) == (before, through, len(prompt) - 1)


@pytest.mark.parametrize("family", cases("gemma3"))
def test_a_cache_that_keeps_losing_parts_of_pictures_changes_no_answer(family_case, folder, family):
    model, chats, expected = family_case(family)

    async def ask(models):
        async with client_of(models) as client:
            for order in ([0, 1, 2, 3, 4, 5], [5, 0, 4, 1, 5, 2], [4, 4, 0, 5, 1, 0]):
                replies = await asyncio.gather(*(greedy_reply(client, "m", as_openai(chats[i], folder)) for i in order))
                assert list(map(tokens_of, replies)) == [expected[index] for index in order]

    with open_models(str(model)) as models:
        served, room = models[model.name], max(len(prompt) for prompt, _, _ in expected) + 20
        small = BatchingSampler(
            stock_model(model), context_length=2048, cache_tokens=room, processor=served.chat.processor
        )
        with closing(small):
            asyncio.run(ask({"m": replace(served, name="m", sampler=small)}))


def test_media_that_fail_to_load_fail_only_their_own_request(family_case):
    model, _, expected = family_case("gemma3")

    def fail(_spans):
        raise OSError("gone")

    async def ask(served):
        prompt, processor = expected[0][0], served.chat.processor
        spans = processor.spans(np.array(prompt), [processor.measure("image", media_bytes("image", 0))])
        failing = TokenRequest(prompt, 6, 0, media=PromptMedia(spans, fail))
        return await at_once(
            served.sampler, [TokenRequest(expected[3][0], len(expected[3][1]), 0, temperature=0), failing]
        )

    with open_models(str(model)) as models:
        answer, error = asyncio.run(ask(models[model.name]))
    assert (answer.ids, str(error)) == (expected[3][1], "gone")


@pytest.mark.parametrize(
    "targets", [first_of_kind(r".*(qkv|linear_fc1|q_proj)", id="all-parts"), in_matrix(r".*qkv", id="encoder-alone")]
)
def test_an_adapter_that_reaches_the_encoder_and_its_base_answer_side_by_side(family_case, folder, tmp_path, targets):
    base, chats, of_base = family_case("qwen3_vl")
    torch.manual_seed(1)
    adapted = get_peft_model(stock_model(base), LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "tuned")
    expected = generated_answers(adapted, stock_processor(base), chats, folder)
    assert expected[0][2].expected != of_base[0][2]
    assert served_answers(tmp_path / "tuned", chats, folder) == {"tuned": expected, "base": of_base}


def test_a_multimodal_model_without_a_processor_still_answers_text(family_case, folder, tmp_path, caplog):
    model, chats, expected = family_case("gemma3")
    shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor*"))
    assert served_answers(tmp_path / "bare", chats[3:4], folder) == {"bare": expected[3:4]}
    assert "bare is served for text alone" in caplog.text


@pytest.mark.matrix
def test_so_does_one_that_was_saved_without_its_encoder(tiny_media_model, folder, tmp_path, caplog):
    model, chats = save_relative(tmp_path / "blind", "qwen3_5", tiny_media_model), conversations(folder, "image")[3:4]
    expected = generated_answers(stock_model(model), stock_processor(tiny_media_model("qwen3_vl")), chats, folder)
    weights = load_file(model / "model.safetensors")
    (model / "model.safetensors").unlink()
    save_file({key: each for key, each in weights.items() if "visual" not in key}, model / "model.safetensors")
    assert served_answers(model, chats, folder) == {"blind": expected}
    assert "blind is served for text alone" in caplog.text


SMALLER = {"do_image_splitting": False}


@pytest.mark.slow
@pytest.mark.matrix
def test_a_run_and_its_base_see_pictures_as_its_processor_args_say(make_media_trial, tiny_media_model, folder):
    trial = make_media_trial(lora={}, data={"processorArgs": SMALLER}, training={"maxSteps": 2, "learningRate": 0.02})
    trial.finish()
    base, chats = tiny_media_model(), conversations(folder, "image")
    processor, model = stock_processor(base, **SMALLER), stock_model(base)
    of_base = generated_answers(model, processor, chats, folder)
    trained = generated_answers(PeftModel.from_pretrained(model, trial.folder / "model"), processor, chats, folder)
    assert trained[0][2].expected != of_base[0][2]
    assert served_answers(trial.folder, chats, folder) == {trial.folder.name: trained, "base": of_base}
    moved = shutil.copytree(trial.folder / "model", trial.storage / "moved")
    assert served_answers(moved, chats, folder)["moved"] == trained


@pytest.mark.slow
@pytest.mark.parametrize("lora", [first_of_kind({}, id="lora"), in_matrix(None, id="projector")])
def test_a_model_that_was_given_ears_hears_and_so_does_its_base_in_a_chat(make_media_trial, folder, lora):
    trial = make_media_trial("joined", lora=lora, training={"maxSteps": 2, "learningRate": 0.02})
    trial.finish()
    export, chats = trial.folder / "model", conversations(folder, "audio")
    expected = {trial.folder.name: generated_answers(stock_model(export), stock_processor(export), chats, folder)}
    assert served_answers(trial.folder, chats, folder) == expected
    assert served_answers(trial.folder, chats, folder, ServeOptions(step=2)) == expected

    async def ask(base):
        async with client_of({"base": base}) as client:
            return tokens_of(await greedy_reply(client, "base", as_openai(chats[0], folder)))

    run = str(trial.folder)
    with open_models(run) as models, open_base(run, ServeOptions(), models[trial.folder.name]) as base:
        prompt, _, logprobs = asyncio.run(ask(base))
    trained_prompt, _, trained_logprobs = expected[trial.folder.name][0]
    assert (prompt, logprobs != trained_logprobs) == (trained_prompt, True)
