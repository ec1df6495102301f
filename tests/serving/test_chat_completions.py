"""/v1/chat/completions, as the real OpenAI client sees it."""

import json

import openai
import pytest

from finetune_worker.data.formats.messages import read_messages
from finetune_worker.data.rows import Chat
from finetune_worker.data.tokenization import ExampleTokenizer
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.inference.base import RequestRefused
from finetune_worker.serving.api import ServedModel
from tests.serving.conftest import CONTEXT, KEY
from tests.support.chats import TOOLS
from tests.support.scripted_sampler import HANG, ScriptedSampler, format_for, logprob_of
from tests.support.templates import supervised_spans

END = "<|im_end|>"
QUESTION = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "forecast", "arguments": {"town": "Oslo"}}\n</tool_call>'
WITH_IDS = {"return_token_ids": True}


def ask(client, messages=QUESTION, model="org/tuned", **parameters):
    return client.chat.completions.create(model=model, messages=messages, **parameters)


def serve_template(models, name):
    chat_format = format_for(name)
    models[name] = ServedModel(name, chat_format, ScriptedSampler(chat_format.tokenizer))
    return models[name].sampler


def test_an_answer_comes_with_its_usage_and_ids(client, sampler, chat_format):
    sampler.will_say(f"Hello{END}")
    reply = ask(client, extra_body=WITH_IDS)
    (choice,), encode = reply.choices, chat_format.tokenizer.encode
    assert (reply.model, choice.message.content, choice.finish_reason) == ("org/tuned", "Hello", "stop")
    assert reply.prompt_token_ids == encode(f"<|im_start|>user\nHi{END}\n<|im_start|>assistant\n")
    assert choice.token_ids == encode(f"Hello{END}")
    usage, prompt = reply.usage, len(reply.prompt_token_ids)
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (prompt, 6, prompt + 6)
    assert usage.prompt_tokens_details.cached_tokens == 3
    assert (sampler.requests[0].max_tokens, sampler.requests[0].streams) == (CONTEXT - prompt, False)


@pytest.mark.parametrize("template", ["chatml", "qwen3", "gptoss", "llama3_1", "mistral_medium_3_5"])
def test_the_prompt_is_the_one_that_training_saw(client, models, template):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "tides", "arguments": '{"town":"Oslo"}'}}
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": [{"type": "text", "text": "Tides "}, {"type": "text", "text": "in Oslo?"}]},
        {"role": "assistant", "content": None, "refusal": None, "annotations": [], "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "content": "Low"},
    ]
    serve_template(models, template).will_say("<eos>")
    reply, tokenizer = (
        ask(client, messages, template, tools=TOOLS, extra_body=WITH_IDS),
        models[template].chat.tokenizer,
    )
    row = Chat(read_messages([*messages, {"role": "assistant", "content": "Low."}], DataWarnings()), TOOLS)
    trained = ExampleTokenizer(tokenizer, [tokenizer.eos_token_id]).tokenize(row, DataWarnings())
    assert reply.prompt_token_ids == list(supervised_spans(trained))[-1][0]


def test_a_developer_is_the_system_for_a_template_that_knows_none(client, models):
    sampler = serve_template(models, "qwen2_5")
    sampler.will_say(END, times=2)
    for role in ("developer", "system"):
        ask(client, [{"role": role, "content": "Be brief."}, *QUESTION], "qwen2_5")
    assert sampler.requests[0].prompt == sampler.requests[1].prompt


def test_template_arguments_reach_the_template(client, models):
    sampler = serve_template(models, "qwen3")
    sampler.will_say(END)
    ask(client, model="qwen3", extra_body={"chat_template_kwargs": {"enable_thinking": False}})
    assert models["qwen3"].chat.tokenizer.decode(sampler.requests[0].prompt).endswith("<think>\n\n</think>\n\n")


def test_the_sampling_parameters_reach_the_sampler(client, sampler):
    sampler.will_say("Hello")
    settings = {"temperature": 0.5, "top_p": 0.9, "presence_penalty": 1, "frequency_penalty": -1, "seed": 7}
    reply = ask(client, model="base", max_completion_tokens=2, logit_bias={"5": 3}, extra_body={"top_k": 4}, **settings)
    (request,) = sampler.requests
    assert {name: getattr(request, name) for name in settings} == settings
    assert (request.top_k, request.logit_bias, request.model) == (4, {5: 3}, "w0")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("He", "length")


def test_choices_differ_in_their_seeds_and_repeat_with_the_requests(client, sampler):
    sampler.will_say(END, times=8)
    for seed in (5, 5, None, None):
        assert [choice.index for choice in ask(client, n=2, seed=seed).choices] == [0, 1]
    seeds = [request.seed for request in sampler.requests]
    assert seeds[:2] == seeds[2:4]
    assert len(set(seeds)) == 6


def test_logprobs_have_each_tokens_bytes_and_rivals(client, sampler):
    sampler.will_say(f"a数{END}")
    choice = ask(client, logprobs=True, top_logprobs=2, extra_body=WITH_IDS).choices[0]
    entries = choice.logprobs.content
    assert bytes(byte for entry in entries for byte in entry.bytes).decode() == f"a数{END}"
    assert [entry.logprob for entry in entries] == [logprob_of(token, n) for n, token in enumerate(choice.token_ids)]
    assert [(top.token, top.logprob - entries[0].logprob) for top in entries[0].top_logprobs] == [("a", 0), ("b", -1)]


@pytest.mark.parametrize(
    ("said", "stop", "content", "tokens"),
    [
        ("one two three", "two", "one ", 7),
        ("one two three", ["three", "e t"], "on", 5),
        ("aab", "ab", "a", 3),
        ("数学 x", "学", "数", 6),
        (f"one tw{END}", "two", "one tw", 7),
        (f"a<bos>b s{END}", "s", "ab ", 5),
        ("a<bos>b", "ab", "", 3),
        ("a<bos>b", "<bos>", "a", 2),
    ],
)
def test_a_stop_string_ends_the_answer_and_is_never_sent(client, sampler, said, stop, content, tokens):
    sampler.will_say(said, HANG, times=2)
    reply = ask(client, stop=stop)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (content, "stop")
    assert reply.usage.completion_tokens == tokens
    assert "".join(chunk.choices[0].delta.content or "" for chunk in ask(client, stop=stop, stream=True)) == content


def test_calls_and_reasoning_are_parsed(client, sampler):
    sampler.will_say(f"<think>\nHm.\n</think>\n\nLet me see.\n{CALL}\n{CALL}{END}")
    (choice,) = ask(client, tools=TOOLS).choices
    message = choice.message
    assert (message.reasoning_content, message.reasoning, message.content) == ("Hm.", "Hm.", "Let me see.")
    assert choice.finish_reason == "tool_calls"
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [{"town": "Oslo"}] * 2
    assert len({call.id for call in message.tool_calls}) == 2


@pytest.mark.parametrize("parameters", [{}, {"tools": TOOLS, "tool_choice": "none"}], ids=["no tools", "none"])
def test_a_call_is_text_unless_calls_are_wanted(client, sampler, parameters):
    sampler.will_say(CALL + END)
    message = ask(client, **parameters).choices[0].message
    assert (message.content, message.tool_calls) == (CALL, None)


@pytest.mark.parametrize(
    ("tool_choice", "start", "rest"),
    [
        ("required", '<tool_call>\n{"name": "', 'tides", "arguments": {}}\n</tool_call>'),
        ({"type": "function", "function": {"name": "tides"}}, '{"name": "tides", "arguments": {', "}}\n</tool_call>"),
    ],
    ids=["required", "named"],
)
def test_tool_choice_starts_the_call_for_the_model(client, sampler, chat_format, tool_choice, start, rest):
    sampler.will_say(rest + END)
    message = ask(client, tools=TOOLS, tool_choice=tool_choice).choices[0].message
    assert chat_format.tokenizer.decode(sampler.requests[0].prompt).endswith(start)
    assert ([call.function.name for call in message.tool_calls], message.content) == (["tides"], None)


@pytest.mark.parametrize(
    "said",
    [f"<think>Hm, 数.</think> naïve 🙂\n{CALL}{CALL}{END}", f"{CALL}{END}", f"{CALL[:-20]} \n{END}", END],
    ids=["all", "call", "malformed", "empty"],
)
def test_the_sdk_adds_a_stream_up_to_the_whole_answer(client, sampler, said):
    sampler.will_say(said, times=4)
    tools = [{**tool, "function": {**tool["function"], "strict": True}} for tool in TOOLS]
    parameters = {"model": "base", "messages": QUESTION, "tools": tools, "n": 2, "seed": 1, "logprobs": True}
    whole = client.chat.completions.create(**parameters)
    with client.chat.completions.stream(**parameters, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    added_by_the_sdk = {"message": {"tool_calls": {"__all__": {"index": True, "function": {"parsed_arguments"}}}}}
    for one, other in zip(streamed.choices, whole.choices, strict=True):
        assert one.model_dump(exclude_none=True, exclude=added_by_the_sdk) == other.model_dump(exclude_none=True)
    assert streamed.usage == whole.usage


async def test_a_stream_sends_text_as_it_comes_and_leaving_it_cancels_the_request(url, sampler):
    sampler.will_say("数", HANG)
    async with (
        openai.AsyncOpenAI(base_url=f"{url}/v1", api_key=KEY) as client,
        await ask(client, stream=True) as stream,
    ):
        assert (await anext(stream)).choices[0].delta.role == "assistant"
        assert (await anext(stream)).choices[0].delta.content == "数"
    assert sampler.cancelled.wait(60)


def test_a_refusal_keeps_its_status_in_a_stream(client, sampler):
    sampler.will_say(RequestRefused("No such token."))
    with pytest.raises(openai.BadRequestError, match="No such token"):
        ask(client, stream=True)


def test_a_fault_in_mid_stream_reaches_the_client(client, sampler):
    sampler.will_say("Hel", RuntimeError("out of memory"))
    with pytest.raises(openai.APIError, match="out of memory"):
        list(ask(client, stream=True))


def test_a_fault_of_one_choice_cancels_the_others(client, sampler):
    sampler.will_say(HANG)
    sampler.will_say(RuntimeError("out of memory"))
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        ask(client, n=2)
    assert sampler.cancelled.is_set()


@pytest.mark.parametrize(
    ("template", "parameters", "param", "words"),
    [
        ("phi3", {"messages": [*QUESTION, {"role": "tool", "content": "b"}]}, "messages", "the role tool"),
        ("gemma", {"messages": QUESTION * 2}, "messages", "must alternate"),
        ("inkling", {"tools": TOOLS, "tool_choice": "required"}, "tool_choice", "cannot start a call"),
    ],
    ids=["role", "refusal", "tool_choice"],
)
def test_what_a_template_cannot_write_is_refused(client, models, template, parameters, param, words):
    serve_template(models, template)
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        ask(client, model=template, **parameters)
    assert refusal.value.param == param


@pytest.mark.parametrize(("template", "warnings"), [("smollm2", 1), ("qwen2_5", 0)])
def test_tools_that_a_template_leaves_out_are_parsed_and_warned_of_once(client, models, caplog, template, warnings):
    serve_template(models, template).will_say(CALL + END, times=2)
    for _ in range(2):
        assert ask(client, model=template, tools=TOOLS).choices[0].finish_reason == "tool_calls"
    assert caplog.text.count("the model does not see them") == warnings


def test_half_a_surrogate_pair_is_replaced(client, sampler, chat_format):
    sampler.will_say(END)
    body = json.dumps({"messages": [{"role": "user", "content": "a\ud83d"}]}).encode()
    client.post("/chat/completions", cast_to=object, content=body)
    assert "a\N{REPLACEMENT CHARACTER}" in chat_format.tokenizer.decode(sampler.requests[0].prompt)
