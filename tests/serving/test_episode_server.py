"""An episode's endpoint, as an agent with the real OpenAI client sees it, and what it records."""

import asyncio
import gc
import json
import weakref
from contextlib import ExitStack

import aiohttp
import openai
import pytest

from finetune_worker.inference.base import RequestRefused
from finetune_worker.run.episodes import Episode
from finetune_worker.serving.episode_server import EpisodeServer
from tests.serving.conftest import CONTEXT
from tests.serving.episodes import END, SETTINGS, agent, shown
from tests.support.chats import TOOLS
from tests.support.scripted_sampler import HANG, ScriptedSampler, format_for, listening, logprob_of

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated$")

CALL = '<tool_call>{"name":"forecast","arguments":{"town":"Oslo","days":2.0}}</tool_call>'
NEXT_TURN = f"\n<|im_start|>user\nMore{END}\n<|im_start|>assistant\n"
QUESTION, MORE = ({"role": "user", "content": text} for text in ("Hi", "More"))


async def ask(client, *messages, **parameters):
    extra = {"return_token_ids": True}
    return await client.chat.completions.create(model="any", messages=messages, extra_body=extra, **parameters)


def said(content):
    return {"role": "assistant", "content": content}


async def test_a_tool_loop_is_one_sequence_of_the_tokens_as_they_were_sampled(chat_format, sampler):
    sampler.will_say(f"<think>Hm</think>{CALL}{END}")
    sampler.will_say(f"Rain<bos>.{END}")
    async with agent(chat_format, sampler) as (client, episode):
        first = await ask(client, QUESTION, tools=TOOLS)
        (call,) = first.choices[0].message.tool_calls
        respelled = call.model_dump() | {"function": {"name": "forecast", "arguments": '{"days":2,"town":"Oslo"}'}}
        result = {"role": "tool", "tool_call_id": call.id, "content": "Wet"}
        second = await ask(client, QUESTION, said(None) | {"tool_calls": [respelled]}, result, tools=TOOLS)
    assert shown(episode, chat_format) == [
        f"«<think>Hm</think>{CALL}{END}»\n<|im_start|>tool\n<tool_response>\nWet\n</tool_response>{END}\n"
        f"<|im_start|>assistant\n«Rain<bos>.{END}»"
    ]
    stored = Episode(group=0, row=0, where="", generation=0, policy_step=0, **episode.recording())
    sampled = [reply.choices[0].token_ids for reply in (first, second)]
    assert stored.sequences[0].ids == second.prompt_token_ids + sampled[1]
    assert stored.sequences[0].log_probs == [logprob_of(token, n) for ids in sampled for n, token in enumerate(ids)]
    assert (stored.completion, stored.raw_completion, stored.completion_ids) == ("Rain.", "Rain<bos>.", sampled[1])
    assert (stored.completions, stored.cut_off, stored.prompt_length) == (2, 0, 1)
    called = said("") | {"reasoning_content": "Hm", "tool_calls": [call.model_dump()]}
    assert json.loads(json.dumps(stored.messages)) == [QUESTION, called, result, said("Rain.")]


@pytest.mark.parametrize(
    ("script", "parameters", "sent_back", "recorded", "cut_off"),
    [
        ("Hello", {"max_tokens": 3}, "Hel", f"«Hel»{END}", 1),
        ("Hello. Bye", {"stop": ". "}, "Hello", f"«Hello. »{END}", 0),
        ("Hello. Bye", {"stop": "."}, "Hello.", f"«Hello.»{END}", 0),
        ("Hello<eos>", {}, "Hello", "«Hello<eos>»", 0),
        (f" Hello\n{END}", {}, [{"type": "text", "text": "Hello"}], f"« Hello\n{END}»", 0),
        (END, {}, None, f"«{END}»", 0),
    ],
    ids=["length", "stop string", "stop string put back", "another stop token", "stripped parts", "empty"],
)
async def test_a_turn_goes_on_however_it_ended(chat_format, sampler, script, parameters, sent_back, recorded, cut_off):
    sampler.will_say(script)
    sampler.will_say(f"Ok{END}")
    async with agent(chat_format, sampler) as (client, episode):
        await ask(client, QUESTION, **parameters)
        await ask(client, QUESTION, said(sent_back), MORE)
    assert shown(episode, chat_format) == [f"{recorded}{NEXT_TURN}«Ok{END}»"]
    assert episode.recording()["cut_off"] == cut_off


async def test_tokens_that_their_text_would_not_give_again_are_kept(chat_format, sampler):
    half_a_character = chat_format.tokenizer.encode("数")[:2]
    sampler.will_say(half_a_character, END, times=2)
    async with agent(chat_format, sampler) as (client, episode):
        first = await ask(client, QUESTION)
        second = await ask(client, QUESTION, first.choices[0].message.model_dump(), MORE)
    before = first.prompt_token_ids + first.choices[0].token_ids
    assert second.prompt_token_ids == before + chat_format.tokenizer.encode(NEXT_TURN)
    assert len(episode.recording()["sequences"]) == 1


async def test_branches_label_their_common_turn_once(chat_format, sampler):
    for text in "ABCD":
        sampler.will_say(text + END)
    async with agent(chat_format, sampler) as (client, episode):
        await ask(client, QUESTION, n=2)
        await asyncio.gather(*(ask(client, QUESTION, said("B"), MORE) for _ in range(2)))
    assert shown(episode, chat_format) == [f"«A{END}»", f"«B{END}»{NEXT_TURN}«C{END}»", f"B{END}{NEXT_TURN}«D{END}»"]


@pytest.mark.parametrize(
    ("history", "parameters", "context"),
    [
        ([QUESTION, said("Edited")], {}, "Edited"),
        ([MORE, said("A")], {}, "A"),
        ([QUESTION, said("A") | {"reasoning_content": "Other"}], {}, "<think>\nOther\n</think>\n\nA"),
        ([QUESTION, said("A")], {"tools": TOOLS}, "A"),
    ],
    ids=["answer", "question", "reasoning", "tools"],
)
async def test_an_agent_that_rewrites_history_starts_a_new_sequence(chat_format, sampler, history, parameters, context):
    sampler.will_say(f"<think>Hm</think>A{END}")
    sampler.will_say(f"B{END}")
    async with agent(chat_format, sampler) as (client, episode):
        await ask(client, QUESTION)
        await ask(client, *history, MORE, **parameters)
    assert shown(episode, chat_format) == [f"«<think>Hm</think>A{END}»", f"{context}{END}{NEXT_TURN}«B{END}»"]


async def test_a_template_that_drops_earlier_reasoning_starts_a_new_sequence():
    qwen3 = format_for("qwen3")
    sampler = ScriptedSampler(qwen3.tokenizer)
    sampler.will_say(f"<think>\nHm\n</think>\n\nA{END}", times=2)
    async with agent(qwen3, sampler) as (client, episode):
        first = await ask(client, QUESTION)
        await ask(client, QUESTION, first.choices[0].message, MORE)
    turn = f"«<think>\nHm\n</think>\n\nA{END}»"
    assert shown(episode, qwen3) == [turn, f"A{END}{NEXT_TURN}{turn}"]
    assert [message.get("reasoning_content") for message in episode.recording()["messages"]] == [None, "Hm"] * 2


async def test_the_start_of_a_forced_call_has_no_labels(chat_format, sampler):
    sampler.will_say("}}</tool_call>" + END)
    sampler.will_say(END)
    async with agent(chat_format, sampler) as (client, episode):
        first = await ask(client, QUESTION, tools=TOOLS[:1], tool_choice="required")
        await ask(client, QUESTION, first.choices[0].message, MORE, tools=TOOLS[:1])
    start = '<tool_call>\n{"name": "forecast", "arguments": {'
    assert shown(episode, chat_format) == [start + "«}}</tool_call>" + f"{END}»{NEXT_TURN}«{END}»"]


async def test_plain_completions_go_on_by_their_text_or_their_ids(chat_format, sampler):
    sampler.will_say("a", chat_format.tokenizer.encode("数")[:1], times=3)
    async with agent(chat_format, sampler) as (client, episode):

        async def complete(prompt):
            extra = {"return_token_ids": True}
            return (
                await client.completions.create(model="any", prompt=prompt, max_tokens=2, extra_body=extra)
            ).choices[0]

        first = await complete("Q")
        second = await complete(f"Q{first.text}R")
        await complete([*second.prompt_token_ids, *second.token_ids, 0])
    assert shown(episode, chat_format) == ["Q«a\ufffd»R«a\ufffd»!«a\ufffd»"]


@pytest.mark.parametrize(("overrides", "expected"), [(True, (0.7, 1, 0, {})), (False, (0, 0.5, 1, {5: 9}))])
async def test_training_overrides_how_a_call_samples_and_evaluation_does_not(chat_format, sampler, overrides, expected):
    sampler.will_say(END, times=2)
    async with agent(chat_format, sampler, overrides_sampling=overrides) as (client, _):
        await ask(client, QUESTION, temperature=0, top_p=0.5, presence_penalty=1, logit_bias={"5": 9})
        await ask(client, QUESTION)
    own, plain = sampler.requests
    assert (own.temperature, own.top_p, own.presence_penalty, own.logit_bias) == expected
    assert plain.temperature == 0.7


async def test_seeds_and_call_ids_come_from_the_episode_alone(chat_format, sampler):
    sampler.will_say(CALL + END, times=12)
    call_ids = []
    for episode_seed, agents_seed in ((11, 1), (11, 2), (12, 1)):
        async with agent(chat_format, sampler, seed=episode_seed) as (client, _):
            replies = [await ask(client, QUESTION, tools=TOOLS, n=2, seed=agents_seed) for _ in range(2)]
        call_ids += [choice.message.tool_calls[0].id for reply in replies for choice in reply.choices]
    seeds = [request.seed for request in sampler.requests]
    assert (seeds[0], seeds[8]) == (11, 12)
    for values in (seeds, call_ids):
        assert values[:4] == values[4:8]
        assert len(set(values)) == 8


async def test_the_limits_are_400s_after_which_the_episode_goes_on(chat_format, sampler):
    sampler.will_say("abcdef", times=2)
    async with agent(chat_format, sampler, max_new_tokens=4, max_calls=2) as (client, episode):
        with pytest.raises(openai.BadRequestError) as full:
            await ask(client, {"role": "user", "content": "a" * CONTEXT})
        assert (await ask(client, QUESTION, max_tokens=10**6)).choices[0].message.content == "abcd"
        nearly_full = await ask(client, {"role": "user", "content": "a" * (CONTEXT - 22)})
        with pytest.raises(openai.BadRequestError) as spent:
            await ask(client, QUESTION)
    assert nearly_full.usage.total_tokens == CONTEXT
    assert (full.value.code, spent.value.code) == ("context_length_exceeded", "max_calls_exceeded")
    assert (episode.recording()["completions"], episode.sampler_error) == (2, None)


async def test_a_call_that_fails_or_is_abandoned_records_nothing_and_costs_no_call(chat_format, sampler):
    fault = RuntimeError("lost")
    for script in (RequestRefused("No."), fault, END, HANG):
        sampler.will_say("a", script)
    sampler.will_say(f"Ok{END}")
    async with agent(chat_format, sampler, max_calls=1) as (client, episode):
        with pytest.raises(openai.BadRequestError):
            await ask(client, QUESTION)
        assert episode.sampler_error is None
        with pytest.raises(openai.InternalServerError):
            await ask(client, QUESTION)
        abandoned = asyncio.create_task(ask(client, QUESTION, n=2))
        assert await asyncio.to_thread(sampler.hanging.wait, 60)
        abandoned.cancel()
        assert await asyncio.to_thread(sampler.cancelled.wait, 60)
        await client.models.list()
        await ask(client, QUESTION)
    assert shown(episode, chat_format) == [f"«Ok{END}»"]
    assert episode.sampler_error is fault


@pytest.mark.parametrize("is_noticed", [True, False])
async def test_a_stream_that_the_agent_stops_reading_is_recorded_as_far_as_it_was_sent(
    chat_format, sampler, is_noticed
):
    sampler.will_say("Ok", HANG)
    async with agent(chat_format, sampler) as (client, episode):
        stream, said = await ask(client, QUESTION, stream=True), ""
        while said != "Ok":
            said += (await anext(stream)).choices[0].delta.content or ""
        if is_noticed:
            await stream.close()
            assert await asyncio.to_thread(sampler.cancelled.wait, 60)
            await client.models.list()
        assert (shown(episode, chat_format), episode.recording()["completion"]) == (["«Ok»"], "Ok")
        await stream.close()
    assert episode.recording()["completions"] == 1


async def test_a_streamed_call_is_recorded_once_its_last_chunk_is_seen(chat_format, sampler):
    sampler.will_say(f"Ok{END}")
    async with agent(chat_format, sampler) as (client, episode), await ask(client, QUESTION, stream=True) as stream:
        while not (await anext(stream)).choices[0].finish_reason:
            pass
        assert shown(episode, chat_format) == [f"«Ok{END}»"]


async def post(session, url, episode, key=None):
    headers = {"Authorization": f"Bearer {key or episode.api_key}"}
    async with session.post(
        f"{url}{episode.path}/chat/completions", json={"messages": [QUESTION]}, headers=headers
    ) as reply:
        return reply.status


async def test_an_episode_takes_only_its_own_key_and_closing_it_ends_its_calls(chat_format, sampler):
    sampler.will_say(HANG)
    server = EpisodeServer(chat_format, "policy")
    async with listening(server.application) as url, aiohttp.ClientSession() as session:
        with server.open(sampler, SETTINGS) as episode, server.open(sampler, SETTINGS) as other:
            assert await post(session, url, episode, other.api_key) == 401
            under_way = asyncio.create_task(post(session, url, episode))
            assert await asyncio.to_thread(sampler.hanging.wait, 60)
        assert (await under_way, await post(session, url, episode)) == (404, 404)
    assert sampler.cancelled.is_set()
    assert (episode.recording()["sequences"], episode.sampler_error) == ([], None)


async def test_512_episodes_are_served_at_once_and_then_forgotten(chat_format, sampler):
    sampler.will_say(f"Ok{END}", times=512)
    server = EpisodeServer(chat_format, "policy")
    async with listening(server.application) as url, aiohttp.ClientSession() as session:
        with ExitStack() as stack:
            episodes = [stack.enter_context(server.open(sampler, SETTINGS)) for _ in range(512)]
            assert set(await asyncio.gather(*(post(session, url, episode) for episode in episodes))) == {200}
            assert {episode.recording()["completions"] for episode in episodes} == {1}
        alive = weakref.WeakSet(episodes)
        del episodes
        gc.collect()
        assert not alive


async def test_a_template_that_knows_no_reasoning_goes_on_from_it():
    smollm2 = format_for("smollm2")
    sampler = ScriptedSampler(smollm2.tokenizer)
    sampler.will_say(turn := f"<think>Hm</think>A{END}", times=2)
    async with agent(smollm2, sampler) as (client, episode):
        await ask(client, QUESTION)
        await ask(client, QUESTION, said("A"), MORE)
    assert shown(episode, smollm2) == [f"«{turn}»{NEXT_TURN}«{turn}»"]


async def test_a_long_episode_encodes_each_message_once_and_renders_twice_a_call_at_most(sampler, monkeypatch):
    chat_format, encoded, rendered, messages = format_for("chatml"), [], [], [QUESTION]
    encode, render = chat_format.encode, chat_format.render
    monkeypatch.setattr(chat_format, "encode", lambda text, *rest: encoded.append(text) or encode(text, *rest))
    monkeypatch.setattr(chat_format, "render", lambda chat: rendered.append(len(chat.messages)) or render(chat))
    sampler.will_say("Okay", times=40)
    async with agent(chat_format, sampler, max_calls=40, max_new_tokens=2) as (client, episode):
        for number in range(40):
            await ask(client, *messages)
            messages += [said("Ok"), {"role": "user", "content": f"Question {number}."}]
    assert ["".join(encoded).count(f"Question {number}.") for number in range(39)] == [1] * 39
    assert max(rendered.count(length) for length in rendered if length > 3) == 2
    assert len(episode.recording()["sequences"]) == 1
