"""Under each of trl's templates, a model that writes what it was trained on is understood and recorded."""

import json
import random
from dataclasses import replace

import pytest

from finetune_worker.data.rows import BadRow, Chat
from finetune_worker.data.tokenization import ExampleTokenizer
from finetune_worker.data.turns import shared_length
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.run.episodes import NO_LABEL
from finetune_worker.serving.chat_completions import chat_call
from finetune_worker.serving.episode_server import EpisodeServer
from finetune_worker.serving.errors import ApiError
from finetune_worker.serving.forced_calls import start_of_call
from finetune_worker.serving.messages import template_messages
from finetune_worker.serving.parameters import ChatParameters
from tests.serving.episodes import SETTINGS
from tests.support.cases import first_of_kind, in_matrix
from tests.support.chats import TOOLS, random_chat
from tests.support.scripted_sampler import ScriptedSampler, format_for
from tests.support.templates import TEXT_NAMES, supervised_spans

KINDS = ("chatml", "smollm2", "qwen2_5", "qwen3", "qwen3_6", "qwen3_coder", "llama3_2", "mistral_medium_3_5", "gptoss")
KINDS += ("glm4moe", "gemma4_v5", "deepseekv3_v2", "deepseekv4_1_flash", "lfm2_2_5", "olmo3_instruct", "muse_spark")
# The server knows neither Inkling's reasoning nor its calls, unless the tokenizer has a response template.
# DiffusionGemma does not write token by token.
NAMES = [name for name in ("chatml", *TEXT_NAMES) if not name.startswith(("inkling", "diffusion"))]
TEMPLATES = [(first_of_kind if name in KINDS else in_matrix)(name, id=name) for name in NAMES]
SHAPES = [
    {"system": calls is True, "tools": tools, "calls": calls, "reasoning": reasoning}
    for tools, calls in ((False, False), (False, "single"), (True, "single"), (True, True))
    for reasoning in (False, True)
]


def trained_chats(chat_format, name):
    """Yields the random chats that training takes, each with the sequences that it makes of them."""
    draw, tokenizer = random.Random(name), chat_format.tokenizer
    examples, count = ExampleTokenizer(tokenizer, sorted(chat_format.stop_ids)), 0
    for shape in SHAPES * 2:
        row = random_chat(draw, 2, **shape)
        # Some of LFM2's templates escape nothing in a call's texts, so no parser could read these back.
        if name.startswith("lfm2") and "quoted" in str([each.get("tool_calls") for each in row["messages"]]):
            continue
        try:
            sequences = examples.tokenize(Chat(template_messages(row["messages"]), row.get("tools")), DataWarnings())
        except BadRow:
            continue
        count += 1
        yield row, sequences
    assert count >= 2


def answers_in(row):
    return [(index, message) for index, message in enumerate(row["messages"]) if message["role"] == "assistant"]


def offered(row):
    """A template may write calls and leave the tools out, so a row can have calls without them."""
    return row.get("tools") or random_chat(random.Random(0), 0)["tools"]


def parts_of(message):
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    calls = [(name, json.loads(given) if isinstance(given, str) else given) for name, given in calls]
    return message.get("reasoning_content", ""), (message["content"] or "").strip(), calls


def is_unclosed(context, target):
    """Training warns of an answer that stands in a block which the prompt has opened. It is read as reasoning."""
    return context.rstrip().endswith("<think>") and "</think>" not in target


def assert_same(texts, expected):
    """Shows only where long texts part."""
    one, other = "\0".join(texts), "\0".join(expected)
    start = max(0, shared_length(one, other) - 60)
    assert one[start : start + 150] == other[start : start + 150]


def assert_understood(answer, message, context, target):
    reasoning, content, calls = parts_of(message)
    if is_unclosed(context, target):
        assert content in answer["reasoning_content"]
    elif calls and content and "<|channel|>analysis" in target:
        # gpt-oss writes the text beside a call as reasoning.
        assert parts_of(answer) == (content, "", calls)
    else:
        assert parts_of(answer) == (reasoning, content, calls), target


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_is_parsed_back(name):
    chat_format = format_for(name)
    for row, sequences in trained_chats(chat_format, name):
        for (_, message), (context, target) in zip(answers_in(row), supervised_spans(sequences), strict=True):
            answer = chat_format.answer(target, context, offered(row))
            assert_understood(answer, message, *map(chat_format.tokenizer.decode, (context, target)))


async def call(episode, messages, tools, **parameters):
    body = {"messages": json.loads(json.dumps(messages)), "tools": tools or [], **parameters}
    (choice,) = await episode.generate(chat_call(episode, ChatParameters.of(body)))
    return choice


def sent_back(message, draw, may_forget):
    """As clients do it: with nulls, without the reasoning, and with the arguments written anew."""
    message = {"tool_calls": None, "refusal": None, **message, "content": message["content"] or draw.choice((None, ""))}
    if may_forget and draw.random() < 0.5:
        message["reasoning_content"] = None
    for each in message["tool_calls"] or ():
        each["function"]["arguments"] = json.dumps(json.loads(each["function"]["arguments"]), indent=1)
    return message


async def replay(chat_format, row, targets, draw, cuts_off, may_forget=True):
    """Plays the row's part of the chat against a model that says the targets. Returns the calls and the recording."""
    sampler, tools = ScriptedSampler(chat_format.tokenizer), row.get("tools")
    messages, choices, targets, call_ids = [], [], iter(targets), {}
    with EpisodeServer(chat_format, "m").open(sampler, replace(SETTINGS, max_new_tokens=9999, max_calls=99)) as episode:
        for message in row["messages"]:
            if message["role"] != "assistant":
                result_of = {"tool_call_id": call_ids.get(message["tool_call_id"])} if "tool_call_id" in message else {}
                messages.append(message | result_of)
                continue
            sampler.will_say(target := next(targets))
            choices.append(await call(episode, messages, tools, max_tokens=max(1, len(target) - cuts_off)))
            messages.append(sent_back(choices[-1].message(), draw, may_forget))
            pairs = zip(message.get("tool_calls", ()), messages[-1]["tool_calls"] or (), strict=False)
            call_ids |= {own["id"]: given["id"] for own, given in pairs}
    return choices, episode.recording()["sequences"]


def assert_recorded(choices, sequences):
    for choice in choices:
        whole = choice.prompt.ids + choice.tokens.ids
        assert any(sequence.ids[: len(whole)] == whole for sequence in sequences)
    labelled = [label for sequence in sequences for label in sequence.labels if label != NO_LABEL]
    assert labelled == [token for choice in choices for token in choice.tokens.ids]
    assert all(
        label in (NO_LABEL, token) for each in sequences for token, label in zip(each.ids, each.labels, strict=True)
    )


def is_playable(chat_format, row, spans):
    """An agent can answer only those calls that the server has recognised."""
    return all(
        "tool_calls" not in message or "tool_calls" in chat_format.answer(target, context, row.get("tools"))
        for (_, message), (context, target) in zip(answers_in(row), spans, strict=True)
    )


@pytest.mark.parametrize("name", TEMPLATES)
async def test_an_episode_is_recorded_as_training_would_tokenize_its_chat(name):
    chat_format, draw = format_for(name), random.Random(name)
    decode, played = chat_format.tokenizer.decode, 0
    for row, trained in trained_chats(chat_format, name):
        if not is_playable(chat_format, row, spans := list(supervised_spans(trained))):
            continue
        targets = [target for _, target in spans]
        # A new sequence has only what the client has sent, and the row has all the reasoning.
        may_forget = len(trained) == 1
        choices, sequences = await replay(chat_format, row, targets, draw, False, may_forget)
        assert_recorded(choices, sequences)
        played += 1
        if any(is_unclosed(decode(context), decode(target)) for context, target in spans):
            continue
        assert_same([decode(each.ids) for each in sequences], [decode(each.ids.tolist()) for each in trained])
        # With only their stop tokens cut off, the turns are closed again as the template closes them.
        cut_choices, cut = await replay(chat_format, row, targets, draw, True, may_forget)
        assert_recorded(cut_choices, cut)
        assert_same([decode(each.prompt.ids) for each in cut_choices], [decode(context) for context, _ in spans])
        assert len(cut) <= len(sequences)
    assert played


@pytest.mark.parametrize("name", TEMPLATES)
async def test_whatever_a_model_says_no_message_is_lost_and_no_token_labelled_twice(name):
    chat_format, draw = format_for(name), random.Random(name)
    tokenizer, stops = chat_format.tokenizer, sorted(chat_format.turn_stop_ids)
    others = [token for token in range(len(tokenizer)) if token not in stops]
    for _ in range(6):
        row = random_chat(draw, 4, system=False, tools=False, calls=False)
        targets = [[*draw.choices(others, k=draw.randint(2, 9)), draw.choice(stops)] for _ in range(4)]
        choices, sequences = await replay(chat_format, row, targets, draw, cuts_off=draw.random() < 0.5)
        assert_recorded(choices, sequences)
        prompt = tokenizer.decode(choices[-1].prompt.ids)
        assert [prompt.count(each["content"]) for each in row["messages"][::2]] == [1] * 4


@pytest.mark.parametrize("name", TEMPLATES)
async def test_a_forced_call_starts_as_training_writes_it_or_is_refused(name):
    chat_format, question = format_for(name), [{"role": "user", "content": "Tides?"}]
    function = {"name": "tides", "arguments": {"town": "Oslo"}}
    answer = {"role": "assistant", "content": "", "tool_calls": [{"id": "abcdefghi", "function": function}]}
    target = chat_format.encode(chat_format.last_turn(Chat(template_messages([*question, answer])))[1])
    sampler, named = ScriptedSampler(chat_format.tokenizer), {"type": "function", "function": {"name": "tides"}}
    with EpisodeServer(chat_format, "m").open(sampler, replace(SETTINGS, max_new_tokens=999)) as episode:
        plain = chat_call(episode, ChatParameters.of({"messages": question, "tools": TOOLS})).prompts[0].ids
        if "tool_calls" not in chat_format.answer(target, plain, TOOLS):
            with pytest.raises(ApiError, match="cannot start a call"):
                await call(episode, question, TOOLS, tool_choice=named)
            return
        start = start_of_call(chat_format, Chat(question, TOOLS), named)
        sampler.will_say(target[len(start) :])
        choice = await call(episode, question, TOOLS, tool_choice=named)
    assert "tides" in chat_format.tokenizer.decode(start)
    assert choice.prompt.ids + choice.tokens.ids == plain + target
    assert parts_of(choice.message()) == parts_of(answer)
