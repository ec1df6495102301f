"""Under any of trl's templates, a chat's tokens are what transformers renders, or its refusal has a cure that works."""

import itertools
import json
import random
import re

import pytest

from finetune_worker.data.formats.messages import read_messages
from finetune_worker.data.rows import BadRow, Chat, with_answer
from finetune_worker.data.tokenization import ExampleTokenizer
from finetune_worker.data.warnings import DataWarnings
from tests.support.cases import first_of_kind, in_matrix
from tests.support.chats import random_chat
from tests.support.templates import EOS, NAMES, freeze_date, supervised_spans, tokenizer_for, with_chatml

KINDS = ("chatml", "smollm2", "gptoss", "deepseekv3", "glm4moe", "qwen3", "gemma4_v10", "llama3_2", "mistral_v2")
TEMPLATES = [(first_of_kind if name in KINDS else in_matrix)(name, id=name) for name in ("chatml", *NAMES)]
# `calls="single"` gives calls that come alone and without text, which is all that some templates take.
SHAPES = [
    {"system": system, "tools": tools, "calls": calls, "reasoning": reasoning}
    for system, tools, calls in ((False, False, False), (True, False, "single"), (True, True, "single"), (True,) * 3)
    for reasoning in (False, True)
]
SWITCHES = ({}, {"enable_thinking": True}, {"enable_thinking": False})
_TAKES_TEXT = re.compile(r"\['arguments'\] \+")


@pytest.fixture(autouse=True)
def _frozen_date(monkeypatch):
    freeze_date(monkeypatch)


def tokenize(tokenizer, chat, arguments=None):
    example_tokenizer = ExampleTokenizer(tokenizer, [tokenizer.eos_token_id], arguments)
    return example_tokenizer.tokenize(chat, DataWarnings()), example_tokenizer.turn_end_ids


def with_text_arguments(message):
    def as_text(function):
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return [{**call, "function": as_text(call["function"])} for call in message["tool_calls"]]


def renderer(tokenizer, row, arguments):
    # Some templates of vision models write nothing of a content that is not a list of parts.
    takes_text = "Hello" in tokenizer.apply_chat_template([{"role": "user", "content": "Hello"}], tokenize=False)

    def as_given(message):
        if not takes_text:
            message = {**message, "content": [{"type": "text", "text": message["content"]}]}
        if "tool_calls" not in message or not _TAKES_TEXT.search(tokenizer.chat_template):
            return message
        return {**message, "tool_calls": with_text_arguments(message)}

    def render(messages, **options):
        given = list(map(as_given, messages))
        return tokenizer.apply_chat_template(given, tools=row.get("tools"), tokenize=False, **arguments, **options)

    return render


def without_asides(messages):
    """Removes what a template may drop from the history once an answer follows."""
    plain = [{key: value for key, value in message.items() if key != "reasoning_content"} for message in messages]
    return [{**message, "content": ""} if "tool_calls" in message else message for message in plain]


def said_in(message):
    """Returns the numbered word of each text in a message."""
    return re.findall(r"[A-Z][a-z]+ \d{4}", json.dumps(message))


def check_turn(tokenizer, render, messages, turn, context, target):
    prompt, whole = render(messages[:turn], add_generation_prompt=True), render(messages[: turn + 1])
    assert context == tokenizer.encode(prompt, add_special_tokens=False)
    assert all(word in prompt for each in messages[:turn] if each["role"] != "assistant" for word in said_in(each))
    text = tokenizer.decode(target)
    assert all(word in text for word in said_in(messages[turn]))
    assert target[-1] in tokenizer.added_tokens_decoder
    if not whole.startswith(prompt):
        history = without_asides(messages[:turn])
        prompt, whole = render(history, add_generation_prompt=True), render([*history, messages[turn]])
    if not whole.startswith(prompt):
        # The generation prompt ends in what no past turn has, such as an opened <think>. The answer follows it.
        bare = render([*history, {"role": "assistant", "content": "\0"}]).partition("\0")[0]
        assert whole.startswith(bare)
        assert re.search(r"</?think>|<channel\|>", prompt[-20:])
        prompt = bare
    added = whole[len(prompt) :]
    if text.startswith(added) and text != added:
        # The template ends no turn, so the header that comes next in its chats does.
        assert text[len(added) :] == ("<|observation|>" if "tool_calls" in messages[turn] else "<|user|>")
    else:
        assert added.startswith(text)
        # Nothing is left over but control tokens, and the next header where a template always writes it.
        rest = tokenizer.decode(tokenizer.encode(added[len(text) :]), skip_special_tokens=True)
        assert rest.strip() in ("", "assistant")


def as_an_api_logs_it(message):
    """Gives a call null for its content, and its arguments as JSON text."""
    if "tool_calls" not in message:
        return message
    return {**message, "content": message["content"] or None, "tool_calls": with_text_arguments(message)}


def check_row(tokenizer, row, arguments):
    messages = row["messages"]
    given = [as_an_api_logs_it(message) if index % 3 else message for index, message in enumerate(messages)]
    chat = Chat(read_messages(given, DataWarnings()), row.get("tools"))
    tokenised, turn_end_ids = tokenize(tokenizer, chat, arguments)
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    for turn, (context, target) in zip(turns, supervised_spans(tokenised), strict=True):
        check_turn(tokenizer, renderer(tokenizer, row, arguments), messages, turn, context, target)
        assert target[-1] in turn_end_ids


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chat_is_what_transformers_renders_or_is_refused_with_a_cure_that_works(name):
    tokenizer, cured, draw = tokenizer_for(name), with_chatml(tokenizer_for(name)), random.Random(name)
    for shape, arguments in itertools.product(SHAPES, SWITCHES):
        row = random_chat(draw, draw.randint(1, 2), **shape)
        try:
            check_row(tokenizer, row, arguments)
            continue
        except BadRow as refusal:
            advice = refusal.advice
        assert name != "chatml"
        assert "model.chatTemplateFrom: {builtin: chatml}" in advice
        assert "Fix the row" not in advice
        check_row(cured, row, arguments)
        if switch := re.search(r"model\.chatTemplateArgs: \{(\w+): (\w+)\}", advice):
            check_row(tokenizer, row, arguments | {switch[1]: json.loads(switch[2])})


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(("start", "rest"), [("The sum is", " four."), ("The sum is ", "four.")])
def test_a_started_answer_has_the_context_of_continue_final_message(name, start, rest):
    tokenizer = tokenizer_for(name)
    prompt = [{"role": "user", "content": "2+2?"}, {"role": "assistant", "content": start}]
    whole = [prompt[0], {"role": "assistant", "content": start + rest}]
    try:
        tokenize(tokenizer, Chat(whole))
    except BadRow:
        tokenizer = with_chatml(tokenizer)
    row, _ = tokenize(tokenizer, with_answer(Chat(prompt), rest))
    ((context, target),) = (map(tokenizer.decode, pair) for pair in supervised_spans(row))
    render = renderer(tokenizer, {}, {})
    assert context == render(prompt, continue_final_message=True)
    assert target.lstrip().startswith("four.")
    assert render(whole).startswith((context + target).removesuffix("<|user|>").removesuffix(EOS))
