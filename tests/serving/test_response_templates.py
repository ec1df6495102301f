"""A tokenizer's response template is used to parse its model's answers, as long as it fits the chat template."""

import pytest

from finetune_worker.serving.answers import Answer
from finetune_worker.serving.call_styles import ToolCall
from finetune_worker.serving.chat_format import ChatFormat
from finetune_worker.serving.response_templates import ResponseTemplateParser
from tests.serving.test_real_templates import answers_in, assert_understood, offered, trained_chats
from tests.support.chats import TOOLS
from tests.support.models import CHAT_TEMPLATE, byte_tokenizer
from tests.support.scripted_sampler import format_for
from tests.support.templates import supervised_spans

# No model writes this format, so only its response template can explain it.
OWN_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ m.content }}",
    "{{ m.content }}{% for c in m.tool_calls %}((do {{ c.function.name }} {{ c.function.arguments | tojson }}))"
    "{% endfor %}",
)
CALLS = {"open_pattern": r"\(\(do (?P<name>\w+) ", "close": "))", "repeats": True, "content": "json"}
CALLS["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
FIELDS = {"thinking": {"open": "((hm ", "close": "))"}, "tool_calls": CALLS, "content": {"close": "<|end|>"}}
CALL = '((do tides {"days": 2}))'


def parse(pieces, chat_template=OWN_TEMPLATE, tools=TOOLS):
    tokenizer = byte_tokenizer(chat_template)
    tokenizer.response_template = {"start_anchor": "<|start|>assistant\n", "fields": FIELDS}
    chat_format = ChatFormat(tokenizer, stop_ids=[tokenizer.eos_token_id], context_length=999)
    parser, answer = chat_format.parser(tokenizer.encode("<|start|>assistant\n"), tools), Answer()
    for piece in pieces:
        answer.extend(parser.feed(piece, is_last=False))
    answer.extend(parser.feed("", is_last=True))
    return answer


@pytest.mark.parametrize(
    ("text", "tools", "expected"),
    [
        (
            f"((hm Why?)) Wait<|start|>. {CALL} Done.",
            TOOLS,
            Answer("Wait.  Done.", "Why?", [ToolCall("tides", {"days": 2})]),
        ),
        ("((hm Why?))Wait. ((do tides {oops)) Done.", TOOLS, Answer("Wait. ((do tides {oops)) Done.", "Why?")),
        (f"Wait. {CALL}", None, Answer(f"Wait. {CALL}")),
    ],
    ids=["call", "malformed", "no tools"],
)
def test_it_explains_a_format_and_loses_no_text(text, tools, expected):
    assert parse([text], tools=tools) == parse(text, tools=tools) == expected


def test_it_is_not_used_once_the_chat_template_has_been_replaced():
    hermes = OWN_TEMPLATE.replace("((do {{ c.function.name }} {{ c.function.arguments", "<tool_call>{{ c.function")
    answer = parse(['<tool_call>{"name": "tides", "arguments": {}}</tool_call>'], hermes.replace("))", "</tool_call>"))
    assert answer == Answer(calls=[ToolCall("tides", {})])


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("name", "described_by"),
    [("qwen3", "qwen3"), ("qwen3_6", "qwen3_5"), ("gptoss", "gptoss"), ("glm4moe", "glm4moe"), ("gemma4_v5", "gemma4")],
)
def test_trls_response_templates_read_back_what_their_chat_templates_write(name, described_by):
    from trl import chat_template_utils

    chat_format = format_for(name)
    chat_format.tokenizer.response_template = getattr(chat_template_utils, f"{described_by}_template")
    assert isinstance(chat_format.parser([0], None), ResponseTemplateParser)
    for row, sequences in trained_chats(chat_format, name):
        for (_, message), (context, target) in zip(answers_in(row), supervised_spans(sequences), strict=True):
            answer = chat_format.answer(target, context, offered(row))
            assert_understood(answer, message, *map(chat_format.tokenizer.decode, (context, target)))
