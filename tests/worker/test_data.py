"""From a file's bytes to supervised tokens."""

import itertools
import json

import pytest

from finetune_api.what import Data
from finetune_worker.data.sources import SourceRows
from finetune_worker.data.tokenising import Tokeniser
from finetune_worker.errors import InvalidData
from finetune_worker.places import Inputs
from tests.support.models import CHAT_TEMPLATE, byte_tokenizer

ROW = '{"prompt": "2+2?", "completion": "four"}'
SHOWN = "<|start|>user\n2+2?<|end|>\n<|start|>assistant\n[four<|end|>]"


def chat(*contents, **changes):
    """Alternating turns. `m1={...}` changes the second."""
    turns = zip(itertools.cycle(("user", "assistant")), contents, strict=False)
    messages = [{"role": role, "content": text, **changes.get(f"m{i}", {})} for i, (role, text) in enumerate(turns)]
    return json.dumps({"messages": messages})


@pytest.fixture
def read(tmp_path):
    """Gives each sequence as text, with what is supervised in square brackets."""

    def read(content, template=CHAT_TEMPLATE, source=None, **settings):
        (tmp_path / "rows.jsonl").write_bytes(content if isinstance(content, bytes) else content.encode())
        data = Data.model_validate({"train": [{"path": "rows.jsonl", **(source or {})}], **settings})
        tokenizer = byte_tokenizer(template)
        rows = SourceRows(
            data, Inputs(str(tmp_path), tmp_path), Tokeniser(tokenizer, [tokenizer.eos_token_id]), data.max_length
        )
        read.counts = rows.counts
        return [show(tokenizer, sequence) for row in rows for sequence in row]

    def show(tokenizer, sequence):
        runs = itertools.groupby(zip(sequence.ids, sequence.supervised, strict=True), key=lambda pair: pair[1])
        texts = ((supervised, tokenizer.decode([token for token, _ in run])) for supervised, run in runs)
        return "".join(f"[{text}]" if supervised else text for supervised, text in texts)

    return read


def test_each_assistant_turn_is_supervised_through_its_stop_token_and_no_further(read):
    assert read(chat("a", "b", "c", "d", "unanswered")) == [
        "<|start|>user\na<|end|>\n<|start|>assistant\n[b<|end|>]\n"
        "<|start|>user\nc<|end|>\n<|start|>assistant\n[d<|end|>]"
    ]


def test_a_turn_of_weight_zero_is_only_context(read):
    assert read(chat("a", "b", "c", "d", m1={"weight": 0}))[0].count("[") == 1


def test_a_template_that_rewrites_earlier_turns_gives_a_sequence_for_each(read):
    template = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content if loop.last else m.content.split('|')[-1] }}")
    assert [
        text.replace("<|start|>", "").replace("<|end|>", "$") for text in read(chat("a", "x|b", "c", "y|d"), template)
    ] == [
        "user\na$\nassistant\n[x|b$]",
        "user\na$\nassistant\nb$\nuser\nc$\nassistant\n[y|d$]",
    ]


def test_the_context_is_the_generation_prompt_even_where_history_is_written_otherwise(read):
    template = CHAT_TEMPLATE.replace("assistant\n{% endif %}", "assistant\nHmm. {% endif %}")
    assert read(ROW, template) == [SHOWN.replace("[", "Hmm. [")]


def test_a_message_that_the_template_drops_is_noticed_before_a_turn_of_weight_zero_too(read):
    template = CHAT_TEMPLATE.replace("for m in messages", "for m in messages if m.role != 'system'")
    with pytest.raises(InvalidData, match=r"leaves out part of message 1 \(system\)"):
        read(chat("Be brief.", "b", "c", "d", m0={"role": "system"}, m1={"weight": 0}), template)


def test_the_templates_date_is_frozen(read):
    assert read(ROW, "{{ strftime_now('%Y-%m-%d') }}" + CHAT_TEMPLATE) == [f"2024-07-26{SHOWN}"]


def test_without_a_template_the_completion_and_one_end_token_are_supervised(read):
    assert read(ROW, None) == read(ROW.replace("four", "four<|end|>"), None) == ["2+2?[four<|end|>]"]


def test_mapped_columns_decide_the_format(read):
    row = '{"q": "2+2?", "a": "four", "messages": "three unread"}'
    assert read(row, source={"columns": {"prompt": "q", "completion": "a"}}) == [SHOWN]


def test_a_prompt_of_messages_is_only_context(read):
    row = {"prompt": json.loads(chat("a", "b", "c"))["messages"], "completion": [{"role": "assistant", "content": "d"}]}
    assert read(json.dumps(row)) == read(chat("a", "b", "c", "d", m1={"weight": 0}))


@pytest.mark.parametrize(
    "content",
    [
        f"\ufeff{ROW}\r\n{ROW}\r\n",
        f"\ufeff{ROW}\n\ufeff{ROW}",
        f"{ROW}\r{ROW}\r",
        f"\n  \n{ROW}  \n,,,\n\t{ROW}\n\n",
        f"{ROW.replace('prompt', 'Prompt')}\n{chat('2+2?', 'four', m0={'role': 'User'}, m1={'tool_calls': None})}",
        f"{ROW}\n{chat([{'type': 'text', 'text': '2+2?'}], 'four')}",
    ],
    ids=["windows", "joined", "old mac", "blank lines", "letter case", "content parts"],
)
def test_a_file_as_people_save_it_gives_the_clean_files_tokens(read, content):
    assert read(content) == [SHOWN, SHOWN]


@pytest.mark.parametrize("typed", ["4", "1.50", "1e3", "true"])
def test_a_number_is_taught_as_it_was_typed(read, typed):
    assert read(ROW.replace('"four"', typed)) == [SHOWN.replace("four", typed)]


def test_a_unicode_line_separator_is_part_of_its_text(read):
    assert read(ROW.replace("four", "a\u2028b\x85c")) == [SHOWN.replace("four", "a\u2028b\x85c")]


BAD_ROWS = [
    (ROW[:-1], "not one JSON object"),
    (ROW.replace('"four"', "9" * 5000), "beyond what JSON may hold"),
    (ROW.replace("}", ', "x": ' + "[" * 10**5), "beyond what JSON may hold here"),
    (chat("a", "b")[:-1] + ', "tools": [{"name": "look_up"}]}', "template leaves out part of the tools"),
    (chat("a", "The weather.", m1={"tool_calls": [{"name": "weather"}]}), "leaves out part of message 2 (assistant)"),
    ('"text"', "not an object"),
    ('{"question": "a", "answer": "b"}', "columns are 'question', 'answer', but messages needs 'messages'"),
    ('{"prompt": "a", "completion": null}', "'completion' (null)"),
    ('{"prompt": "a", "completion": " "}', "the completion is empty"),
    ('{"prompt": {"a": 1}, "completion": "b"}', "the prompt should be text"),
    ('{"prompt": "\\ud83d", "completion": "b"}', "half of a \\u surrogate pair"),
    ('{"messages": "hello"}', "should be a list"),
    ('{"messages": ["hello"]}', "message 1 should be an object"),
    (chat("a"), "no assistant turn"),
    (chat("a", ""), "message 2 is an empty assistant turn"),
    (chat("a", None), "message 2 has no content"),
    (chat("a", "b", m1={"role": "bot"}), "message 2 has an unknown role"),
    (chat("a", "b", m1={"weight": 0}), "every assistant turn has weight 0"),
    (chat("a", "b<|end|>c"), "message 2 spells the model's stop token <|end|>"),
    (chat("a", "b", m1={"tool_calls": 3}), "message 2 has a tool call without"),
    (chat("a", "b", m1={"tool_calls": [{"function": {"name": "look_up"}}]}), "template leaves out part of message 2"),
]


@pytest.mark.parametrize(("row", "words"), BAD_ROWS, ids=[words for _, words in BAD_ROWS])
def test_a_bad_row_is_named_by_file_and_line_or_skipped_and_counted(read, row, words):
    content = f"{ROW}\n\n{row}\n"
    with pytest.raises(InvalidData) as refusal:
        read(content)
    assert str(refusal.value).startswith("rows.jsonl, line 3: ")
    assert words in str(refusal.value)
    assert read(content, invalidRows="skip") == [SHOWN]
    assert (read.counts.rows, read.counts.skipped) == (1, 1)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("\n", "rows.jsonl: the file has no rows"),
        (f"[{ROW}]", "line 1: this is a JSON array"),
        (ROW.encode("utf-16"), "line 1: this is not UTF-8"),
        (f"{ROW}\n{ROW.replace('four', 'é')}".encode("latin-1"), "line 2: the line has bytes that are not UTF-8"),
    ],
)
def test_a_file_of_another_kind_is_explained(read, content, words):
    with pytest.raises(InvalidData, match=words):
        read(content)


def test_an_overlong_row_fails_or_is_skipped_or_cut(read):
    content = "\n".join([ROW, ROW.replace("four", "four, or so"), ROW.replace("2+2?", "a very long question")])
    with pytest.raises(InvalidData, match=r"line 2: the row has 35 tokens, and data\.maxLength is 28"):
        read(content, maxLength=28)
    assert read(content, maxLength=28, overlong="skip") == [SHOWN]
    assert read(content, maxLength=28, overlong="truncate") == [SHOWN, SHOWN.replace("four<|end|>", "four,")]
    assert read.counts.model_dump() == {"rows": 2, "skipped": 1, "truncated": 1}


SECRET = "patient4711"
ASKS = chat(SECRET, SECRET)
QUOTING = "{{ raise_exception('Cannot take ' + messages[0].content) }}"
# Jinja lets a KeyError through, and its text is the key.
CRASHING = "{{ ('%(' + messages[0].content + ')s') % {} }}"
PRIVATE_ROWS = [
    (SECRET, CHAT_TEMPLATE, "not one JSON object"),
    (json.dumps(SECRET), CHAT_TEMPLATE, "not an object"),
    (json.dumps({"question": SECRET}), CHAT_TEMPLATE, "columns are 'question'"),
    (json.dumps({"Prompt": SECRET, "PROMPT": SECRET}), CHAT_TEMPLATE, "both 'Prompt' and 'PROMPT'"),
    (json.dumps({"prompt": {SECRET: SECRET}, "completion": "b"}), CHAT_TEMPLATE, "should be text, not an object"),
    (json.dumps({"prompt": f"{SECRET}\ud83d", "completion": "b"}), CHAT_TEMPLATE, "surrogate pair"),
    (json.dumps({"messages": SECRET}), CHAT_TEMPLATE, "should be a list"),
    (json.dumps({"messages": [SECRET]}), CHAT_TEMPLATE, "should be an object"),
    (ASKS[:-1] + f', "tools": "{SECRET}"}}', CHAT_TEMPLATE, "the tools are not valid JSON"),
    (ASKS[:-1] + f', "tools": [{{"name": "{SECRET}s"}}]}}', CHAT_TEMPLATE, "leaves out part of the tools"),
    (chat("a", "b", m1={"role": SECRET}), CHAT_TEMPLATE, "unknown role"),
    (chat("a", "b", m1={"weight": SECRET}), CHAT_TEMPLATE, "weight other than"),
    (chat("a", {"text": SECRET}), CHAT_TEMPLATE, "message 2 should be text"),
    (chat("a", [{"type": SECRET}]), CHAT_TEMPLATE, "part that is not text"),
    (chat("a", [{"type": "text", "text": {"a": SECRET}}]), CHAT_TEMPLATE, "a part of message 2 should be text"),
    (chat("a", "b", m1={"tool_calls": [SECRET]}), CHAT_TEMPLATE, "without a function's name"),
    (chat("a", "b", m1={"tool_calls": [{"name": "f", "arguments": SECRET}]}), CHAT_TEMPLATE, "arguments in message 2"),
    (chat("a", "b", m1={"tool_calls": [{"name": SECRET}]}), CHAT_TEMPLATE, "leaves out part of message 2"),
    (chat("a", f"{SECRET}<|end|>{SECRET}"), CHAT_TEMPLATE, "stop token"),
    (chat(SECRET), CHAT_TEMPLATE, "no assistant turn"),
    (chat(SECRET * 9, SECRET), CHAT_TEMPLATE, "data.maxLength is 99"),
    (ASKS, QUOTING, "refuses the conversation (TemplateError)"),
    (ASKS, "{{ {}[messages[0].content].a }}", "refuses the conversation (UndefinedError)"),
    (ASKS, "{{ raise_exception('Roles must alternate') }}", "refuses the conversation (Roles must alternate)"),
    (ASKS, CRASHING, "raised KeyError"),
]


@pytest.mark.parametrize("policy", ["fail", "skip"])
@pytest.mark.parametrize(("row", "template", "words"), PRIVATE_ROWS, ids=[words for *_, words in PRIVATE_ROWS])
def test_a_refusal_gives_the_place_and_the_cause_but_no_cell(read, row, template, words, policy):
    with pytest.raises(InvalidData) as refusal:
        read(row, template, invalidRows=policy, overlong=policy, maxLength=99)
    message = refusal.value.outcome().message
    assert "rows.jsonl, line 1: " in message
    assert words in message
    assert SECRET not in message


def test_what_a_crash_says_of_a_row_reaches_the_log_and_no_report(make_trial, tiny_model, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text(ASKS)
    trial, reports = make_trial(tiny_model(template=CRASHING), rows), []
    outcome = trial.attempt(on_report=reports.append).outcome
    assert (outcome.reason, "line 1: tokenising the row raised KeyError" in outcome.message) == ("InvalidData", True)
    assert SECRET not in repr([outcome, reports])
    assert SECRET in trial.log
