"""An answer is split into reasoning, content and calls, the same way however its text arrives."""

import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from finetune_worker.serving.answer_parser import AnswerParser, Markers
from finetune_worker.serving.answers import Answer
from finetune_worker.serving.call_styles import STYLES, ToolCall
from finetune_worker.serving.reasoning import BLOCKS, without_reasoning
from finetune_worker.serving.stopping import StopStrings
from finetune_worker.serving.vocabulary import Detokenizer, Vocabulary
from tests.support.models import byte_tokenizer

HARMONY = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>"]
MARKERS = Markers([*HARMONY, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<pad>"])
SCHEMAS = {"f": {"properties": {"zip": {"type": "string"}, "n": {"type": "integer"}}}}
ARGUMENTS = '{"zip": "0150", "n": 7}'
OBJECT = f'{{"name": "f", "arguments": {ARGUMENTS}}}'
CALL = ToolCall("f", json.loads(ARGUMENTS))
PLAIN, THINKING, HEADER = "assistant\n", "assistant\n<think>\n", "<|start|>assistant"


def parse(pieces, prompt_end=PLAIN, schemas=SCHEMAS):
    parser, answer = AnswerParser(MARKERS, prompt_end, schemas, keeps_special=False), Answer()
    for piece in pieces:
        answer.extend(parser.feed(piece, is_last=False))
    answer.extend(parser.feed("", is_last=True))
    return answer


@pytest.mark.parametrize(
    ("prompt_end", "text", "expected"),
    [
        (PLAIN, " a <pad>b\n", Answer(" a b\n")),
        (PLAIN, "\n<think> a\n</think>\n\nb", Answer("b", "a")),
        (PLAIN, "<think>a", Answer("", "a")),
        (PLAIN, "Write <think>a</think>.", Answer("Write <think>a</think>.")),
        (THINKING, f"<tool_call>{OBJECT}</tool_call></think>b", Answer("b", f"<tool_call>{OBJECT}</tool_call>")),
        (PLAIN, f"a\n<tool_call>{OBJECT}</tool_call>\nb", Answer("a\n\nb", calls=[CALL])),
        (PLAIN, f"<tool_call>{OBJECT}", Answer(calls=[CALL])),
        (PLAIN, f"<tool_call>{{</tool_call><tool_call>{OBJECT}", Answer("<tool_call>{</tool_call>", calls=[CALL])),
        (PLAIN, f"<|python_tag|>{OBJECT}; {OBJECT}", Answer(calls=[CALL, CALL])),
        (PLAIN, f"\n{OBJECT.replace('arguments', 'parameters')}", Answer(calls=[CALL])),
        (PLAIN, f"<function=f>{ARGUMENTS}</function>", Answer(calls=[CALL])),
        (PLAIN, f"[TOOL_CALLS] [{OBJECT}, {OBJECT}]", Answer(calls=[CALL, CALL])),
        (PLAIN, f"[TOOL_CALLS]f[CALL_ID]abcdefghi[ARGS]{ARGUMENTS}", Answer(calls=[CALL])),
        (
            PLAIN,
            "<function=f><parameter=zip>\n150\n</parameter><parameter=n>\n7\n</parameter></function>",
            Answer(calls=[ToolCall("f", {"zip": "150", "n": 7})]),
        ),
        (
            HEADER,
            f"<|channel|>analysis<|message|>a<|end|>{HEADER}<|channel|>commentary<|message|>b<|end|>"
            f"{HEADER}<|channel|>commentary to=functions.f <|constrain|>json<|message|>{ARGUMENTS}",
            Answer("b", "a", [CALL]),
        ),
        (HEADER, f"<|channel|>final<|message|>{OBJECT}", Answer(OBJECT)),
        (HEADER, f"<|channel|>analysis<|message|>a<|end|>{HEADER}<|channel|>fi", Answer("", "a")),
        (HEADER, "no header", Answer("no header")),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_an_answer_is_split_into_its_parts(prompt_end, text, expected):
    assert parse([text], prompt_end) == parse(text, prompt_end) == expected


@pytest.mark.parametrize(
    "text",
    [
        f"Look: <tool_call>{OBJECT[:-1]}</tool_call>\n",
        f"<tool_call>{OBJECT}}}</tool_call>",
        '<tool_call>{"name": "f", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "f", "arguments": {"n": NaN}}</tool_call>',
        '<tool_call>{"name": "f", "arguments": ' + '{"a": ' * 200 + "1" + "}" * 201,
        '<tool_call>{"name": "f", "arguments": {"zip": "<function=f>{}</function>',
        "<tool_call><function=f><parameter=zip>1</parameter>",
        '[TOOL_CALLS]f[ARGS]{"zip": ',
        "[TOOL_CALLS][]",
        "<|python_tag|>print(1)",
        "<function_calls>f(1)</function_calls>",
        "<function_calls>f(n=__import__('os'))</function_calls>",
        OBJECT.replace('"f"', '"Ann"'),
        f"An example: {OBJECT}",
        '{"name": "f"}',
    ],
    ids=lambda text: text[:40],
)
def test_what_is_not_a_call_comes_back_as_it_was_written(text):
    assert parse([text]) == Answer(text)


@pytest.mark.parametrize(
    ("prompt_end", "text"), [(PLAIN, OBJECT), (HEADER, f" to=functions.f<|channel|>commentary<|message|>{ARGUMENTS}")]
)
def test_nothing_is_a_call_where_no_tools_were_offered(prompt_end, text):
    assert parse([text], prompt_end, schemas={}) == Answer(text)


FRAGMENTS = [*STYLES, *(style.closer for style in STYLES.values()), *BLOCKS, *BLOCKS.values(), *MARKERS.special]
FRAGMENTS = [*sorted(FRAGMENTS), OBJECT, ARGUMENTS, HEADER, "analysis", "f", ">", "<", "[", "{", " ", "\n", "word"]


@pytest.mark.parametrize("prompt_end", [PLAIN, THINKING, HEADER])
def test_the_pieces_add_up_to_the_same_wherever_the_text_is_cut(prompt_end):
    draw = random.Random(prompt_end)
    for _ in range(1500):
        text = "".join(draw.choices(FRAGMENTS, k=draw.randint(1, 8)))
        cuts = sorted(draw.choices(range(len(text) + 1), k=draw.randint(1, 12)))
        pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
        schemas = draw.choice((SCHEMAS, {}))
        whole = parse([text], prompt_end, schemas)
        assert parse(pieces, prompt_end, schemas) == whole, pieces
        if prompt_end != HEADER and not whole.calls:
            assert (whole.reasoning + whole.content).count("word") == text.count("word"), text


@pytest.mark.parametrize("text", ["a</think>\nb", "[THINK]a[/THINK]b", "a<|end|><|channel|>final<|message|>b", "b"])
def test_the_metrics_see_what_follows_the_reasoning(text):
    assert without_reasoning(text) == "b"


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3))
def test_a_text_ends_before_the_first_stop_string_that_it_completes(pieces, stops):
    matcher, sent, seen = StopStrings(stops), "", ""
    for piece in pieces:
        sent, seen = sent + matcher.add(piece), seen + piece
        assert bool(matcher.found) == any(stop in seen for stop in stops)
        if matcher.found:
            break
    assert sent + matcher.rest() == seen[: min((seen.index(stop) for stop in stops if stop in seen), default=None)]


def sentencepiece_tokenizer():
    """As Llama 2's: a text starts with a space that is dropped again, and what has no token is written as bytes."""
    names = ["<unk>", "▁", "a", "b", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokenizer = Tokenizer(models.BPE({name: n for n, name in enumerate(names)}, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, unk_token="<unk>", eos_token="</s>")


@pytest.mark.parametrize("make_tokenizer", [byte_tokenizer, sentencepiece_tokenizer])
def test_tokens_give_the_same_text_one_by_one_and_never_half_a_character(make_tokenizer):
    tokenizer, draw = make_tokenizer(), random.Random(0)
    vocabulary = Vocabulary(tokenizer)
    for _ in range(300):
        text = "".join(draw.choices(["a", " ", " a", "b", "é", "数", "🙂", "\n"], k=draw.randint(1, 8)))
        valid = tokenizer.encode(text)
        damaged = [draw.randrange(len(tokenizer) + 3) if draw.random() < 0.3 else token for token in valid]
        assert vocabulary.text(valid) == text
        assert b"".join(vocabulary.spelling(token)[1] for token in valid).decode() in (text, f" {text}")
        for ids, after in ((valid, []), (damaged, []), (damaged, vocabulary.any_text)):
            detokenizer = Detokenizer(vocabulary, after)
            assert "".join(map(detokenizer.add, ids)) + detokenizer.rest() == vocabulary.text(ids, after)
