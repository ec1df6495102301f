"""What an agent and a reward get of a row."""

import json
from dataclasses import replace

import pytest

from finetune_worker.common.errors import InvalidData
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.rows import TokenSequence
from finetune_worker.episodes.tasks import TaskRow
from tests.support.reading import Reading, lines

ASKED = [
    {"role": "user", "content": "1+1?"},
    {"role": "assistant", "content": "2"},
    {"role": "user", "content": "2+2?"},
]
GOLD = {"role": "assistant", "content": "four"}
SHAREGPT = [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "four"}]


@pytest.fixture
def read(tmp_path):
    def rows(content, method="agent", part="train", **settings):
        reading = Reading(tmp_path)
        reading(content, method=method, **settings)
        dataset = Dataset(reading.store, reading.key, part)
        return [TaskRow.of(dataset, index) for index in range(len(dataset))]

    return rows


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"messages": [*ASKED, GOLD]}, ASKED),
        ({"messages": ASKED}, ASKED),
        ({"prompt": [*ASKED, GOLD, GOLD]}, ASKED),
        ({"prompt": [*ASKED, GOLD]}, [*ASKED, GOLD]),
        ({"conversations": SHAREGPT, "system": "Be brief."}, SHAREGPT[:1]),
        ({"messages": json.dumps([*ASKED, GOLD])}, json.dumps(ASKED)),
    ],
)
def test_a_rewards_prompt_is_what_the_model_saw_in_the_shape_of_the_row(read, row, prompt):
    (found,) = read(lines(row), method="grpo")
    assert found.columns["prompt"] == prompt


@pytest.mark.parametrize(("stored", "prompt"), [([*ASKED, GOLD], ASKED), (SHAREGPT, SHAREGPT[:1]), ("2+2?", "2+2?")])
def test_the_first_releases_tokens_give_no_answer_away_either(stored, prompt):
    source = json.dumps({"where": "rows.jsonl, line 1", "cells": {"prompt": stored}})
    row = TaskRow.of([[replace(TokenSequence.with_spans([1], []), source=source)]], 0)
    assert (row.columns["prompt"], row.messages[-1]) == (prompt, ASKED[-1])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("rows.jsonl", lines({"order": "7", "note": "a, b"}, {"order": "8", "note": ""})),
        ("rows.csv", 'order,note\n7,"a, b"\n8,\n'),
        ("rows.csv", "\ufefforder;note\r\n7;a, b\r\n8;\r\n"),
        ("rows.tsv", "Open orders\n\norder\tnote\n7\ta, b\n8\t\n"),
    ],
)
def test_an_agents_rows_may_have_any_columns(read, name, content):
    assert [row.columns for row in read(content, name=name)] == [
        {"order": "7", "note": "a, b"},
        {"order": "8", "note": ""},
    ]


def test_a_table_of_one_column_keeps_its_first_line_as_the_header(read):
    rows = read("task\nls | wc\npwd\n", name="rows.csv")
    assert [row.columns for row in rows] == [{"task": "ls | wc"}, {"task": "pwd"}]


def test_a_column_that_a_table_has_twice_is_refused(read):
    with pytest.raises(InvalidData, match="the column 'order' twice"):
        read("order,order\n1,2\n", name="rows.csv")


def test_a_sources_columns_and_templates_add_to_the_row(read):
    source = {"columns": {"system": "rules"}, "templates": {"prompt": "Order {{ order }}?"}}
    (row,) = read(lines({"order": 7, "rules": "Be brief.", "image": "a.png"}), source=source)
    assert row.columns == {
        "order": 7,
        "rules": "Be brief.",
        "image": "a.png",
        "system": "Be brief.",
        "prompt": "Order 7?",
    }


@pytest.mark.parametrize("method", ["agent", "grpo"])
def test_a_row_keeps_its_number_in_the_file_whichever_others_are_skipped_or_held_out(read, method):
    content = "{broken\n".join([lines({"prompt": "0"}), lines(*({"prompt": str(number)} for number in range(2, 9)))])
    parts = [read(content, method, part, invalidRows="skip", evalFraction=0.25) for part in ("train", "eval")]
    assert list(map(len, parts)) == [6, 2]
    assert all(row.number == int(row.columns["prompt"]) for part in parts for row in part)
