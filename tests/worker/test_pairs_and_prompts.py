"""The formats of dpo and grpo."""

import csv
import io
import json

import pyarrow as pa
import pytest
from pyarrow import parquet

from finetune_worker.common.errors import InvalidData
from tests.support.reading import Reading, lines

ASKED = "<|start|>user\n2+2?<|end|>\n<|start|>assistant\n"
EARLIER = "<|start|>user\nHi<|end|>\n<|start|>assistant\nHello<|end|>\n"
PAIR = {"chosen": "4", "rejected": "5"}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


HISTORY = [user("Hi"), assistant("Hello"), user("2+2?")]
PROMPTS = [
    ({"prompt": "2+2?"}, {}, ASKED),
    ({"Question": "2+2?", "prompt": "another"}, {"prompt": "question"}, ASKED),
    ({"prompt": HISTORY}, {}, EARLIER + ASKED),
    ({"prompt": "2+2?", "system": "Add"}, {"system": "system"}, "<|start|>system\nAdd<|end|>\n" + ASKED),
    ({"instruction": "Add", "input": "2+2?", "output": "x"}, {}, ASKED.replace("2+2", "Add\n\n2+2")),
    ({"instruction": "2+2?", "history": [["Hi", "Hello"]]}, {}, EARLIER + ASKED),
    ({"messages": [*HISTORY, assistant("left out")]}, {}, EARLIER + ASKED),
    ({"conversations": [{"from": "human", "value": "2+2?"}]}, {}, ASKED),
]


@pytest.fixture
def read(tmp_path):
    return Reading(tmp_path)


@pytest.mark.parametrize(("row", "columns", "context"), PROMPTS)
def test_either_method_takes_a_prompt_in_any_form(read, row, columns, context):
    assert read(lines(row | PAIR), source={"columns": columns}, method="dpo") == [
        f"{context}[{n}<|end|>]" for n in "45"
    ]
    assert read(lines(row), source={"columns": columns}, method="grpo") == [context]
    assert read.summary.turn_end_ids == [read.tokenizer.eos_token_id]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": 4, "rejected": [assistant("5")]},
        {"prompt": HISTORY, "chosen": {"from": "gpt", "value": "4"}, "rejected": assistant("5")},
        {"chosen": [*HISTORY, assistant("4")], "rejected": [*HISTORY, assistant("5")]},
        {"prompt": "2+2?", "chosen": [*HISTORY, assistant("4")], "rejected": [*HISTORY, assistant("5")]},
    ],
)
def test_answers_may_be_messages_or_whole_conversations(read, row):
    assert read(lines(row), method="dpo") == [f"{EARLIER}{ASKED}[{number}<|end|>]" for number in "45"]


def test_the_method_decides_between_formats_that_both_match(read):
    row = lines({"instruction": "2+2?", "output": "four", **PAIR})
    assert [len(read(row, method=method)) for method in ("sft", "dpo")] == [1, 2]
    with pytest.raises(InvalidData, match="it fits method: dpo"):
        read(lines({"prompt": "2+2?", **PAIR}))


def test_tables_and_models_without_a_template(read):
    table = "\ufeffPrompt;Chosen;Rejected\r\n2+2?;4.0;05\r\n"
    assert read(table, name="a.csv", template=None, method="dpo") == ["2+2?[4.0<|end|>]", "2+2?[05<|end|>]"]
    assert read(table, name="a.csv", template=None, method="grpo") == ["2+2?"]
    assert read("instruction\n2+2?\n", name="b.csv", method="grpo") == [ASKED]


def test_equal_pairs_are_trained_and_reported(read):
    equal = {"prompt": "2+2?", "chosen": "4", "rejected": "4"}
    assert len(read(lines(equal | PAIR, equal, equal, equal), method="dpo")) == 8
    assert read.warnings == [
        "rows.jsonl, line 2 and 2 more: chosen and rejected are equal, so the pair teaches nothing (3 in all)."
    ]


@pytest.mark.parametrize(
    ("method", "row", "problem"),
    [
        ("dpo", {"prompt": "a", "chosen": "b"}, "preference needs 'chosen' and 'rejected'"),
        ("dpo", PAIR, "the row has no prompt"),
        ("dpo", {"prompt": "a", "chosen": "b", "rejected": " "}, "the rejected answer is empty"),
        ("dpo", {"prompt": "a", "chosen": [], "rejected": "b"}, "the chosen answer is empty"),
        (
            "dpo",
            {"chosen": [user("a"), assistant("b")], "rejected": [user("c"), assistant("d")]},
            "should differ first",
        ),
        ("grpo", {"question": "a"}, "prompt needs 'prompt' or 'instruction' or"),
        ("grpo", {"prompt": " "}, "the prompt is empty"),
        ("grpo", {"prompt": [assistant("a")]}, "the prompt has no user's message"),
        ("grpo", {"prompt": "a<|end|>"}, "spells the model's stop token"),
    ],
)
def test_a_bad_row_is_named(read, method, row, problem):
    with pytest.raises(InvalidData, match=rf"rows\.jsonl, line 1: .*{problem}"):
        read(lines(row), method=method)


def test_a_pair_is_cut_or_skipped_as_a_whole_and_a_prompt_is_never_cut(read):
    rows = lines(*({"prompt": "a" * size, "chosen": "4", "rejected": "long"} for size in (1, 2, 3)))
    assert len(read(rows, method="dpo", maxLength=22, overlong="truncate")) == 4
    assert (read.counts.truncated, read.counts.skipped) == (2, 1)
    assert [text.count("a<") for text in read(rows, method="grpo", maxLength=22, overlong="truncate")] == [1, 1]
    with pytest.raises(
        InvalidData, match=r"line 3: the row has 22 tokens before its answer, and data\.maxLength is 22"
    ):
        read(rows, method="grpo", maxLength=22)


def test_a_cut_that_leaves_one_answer_skips_the_pair_and_one_that_makes_them_equal_is_reported(read):
    late = {"chosen": [assistant("so"), user("and then?"), assistant("4")], "rejected": "5"}
    rows = lines(*({"prompt": "2+2?"} | pair for pair in (late, {"chosen": "1234567", "rejected": "1234568"}, PAIR)))
    shown = read(rows, method="dpo", maxLength=28, overlong="truncate", supervise="last")
    assert shown == [f"{ASKED}[{answer}]" for answer in ("12345", "12345", "4<|end|>", "5<|end|>")]
    assert (read.counts.truncated, read.counts.skipped) == (1, 1)
    assert any("line 2: truncation leaves chosen and rejected equal" in text for text in read.summary.warnings)


@pytest.mark.parametrize("cell", [assistant("4"), [assistant("4")], [{"from": "gpt", "value": "4"}]])
def test_a_table_may_hold_an_answer_as_json_and_other_json_stays_text(read, cell):
    csv.writer(table := io.StringIO()).writerows([("prompt", *PAIR), ("2+2?", json.dumps(cell), '{"sum": 5}')])
    shown = read(table.getvalue(), name="pairs.csv", method="dpo")
    assert shown == [f"{ASKED}[{answer}<|end|>]" for answer in ("4", '{"sum": 5}')]


def test_rewards_get_the_prompt_as_in_the_row_and_the_other_columns_with_their_types(read):
    others = {"answer": "007", "count": 3, "share": 1.5, "tests": [{"in": "é"}], "hint": None}
    table = pa.Table.from_pylist([{"question": HISTORY, "image": b"\xff", **others}])
    parquet.write_table(table, content := io.BytesIO())
    for name, file in (("a.jsonl", lines({"question": HISTORY, **others})), ("a.parquet", content.getvalue())):
        read(file, name=name, source={"columns": {"prompt": "question"}}, method="grpo")
        assert json.loads(read.rows[0][0].source) == {
            "where": f"{name}, line 1",
            "row": 0,
            "cells": {"prompt": HISTORY, **others},
            "messages": HISTORY,
            "tools": None,
        }
