"""The rows of kto, as TRL, LLaMA-Factory and spreadsheets write them, and the balance of their labels."""

import json

import pytest

from finetune_api.spec import Spec
from finetune_worker.common.errors import InvalidData
from finetune_worker.data.dataset import Dataset
from finetune_worker.methods.kto import KtoMethod
from tests.support.jobs import manifest
from tests.support.reading import SHOWN, Reading, lines

USER, ANSWER = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "four"}


@pytest.fixture
def read(tmp_path):
    return Reading(tmp_path)


def labels(read):
    return [json.loads(answer.source)["label"] for (answer,) in read.rows]


def rated(*values):
    return lines(*({"prompt": "2+2?", "completion": "four", "label": value} for value in values))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "2+2?", "completion": "four", "label": False},
        {"prompt": [USER], "completion": [ANSWER], "label": False},
        {"completion": [USER, ANSWER], "label": False},
        {"messages": [USER, ANSWER], "label": False},
        {"messages": [USER], "completion": "four", "label": False},
        {"instruction": "2+2?", "input": "", "output": "four", "kto_tag": False},
        {"conversations": [{"from": "human", "value": "2+2?"}, {"from": "gpt", "value": "four"}], "kto_tag": "false"},
    ],
)
def test_each_form_of_a_row_gives_the_same_tokens_and_label(read, row):
    assert read(lines(row), method="kto") == [SHOWN]
    assert (labels(read), read.warnings) == ([False], [])


def test_a_label_rates_only_the_last_answer_of_a_conversation(read):
    (shown,) = read(lines({"messages": [USER, ANSWER, USER, ANSWER], "label": True}), method="kto")
    assert shown == SHOWN.replace("[", "").replace("]", "\n") + SHOWN


def test_labels_are_read_as_people_write_them(read):
    good, bad = [True, 1, 1.0, "TRUE", " True ", "1", "Yes", "👍"], [False, 0, -1, "FALSE", "0.0", "no", "Down"]
    good += ["t", "WAHR", "thumbs_up", "👍🏽", "Like", "+1"]
    bad += ["f", "FAUX", "Thumbs Down", "👎\ufe0f", "negative", "-1"]
    read(rated(*good, *bad), method="kto")
    assert labels(read) == [True] * len(good) + [False] * len(bad)
    read("Prompt;Completion;Label\r\n2+2?;four;TRUE\r\n2+2?;five;FALSE\r\n", name="rows.csv", method="kto")
    assert labels(read) == [True, False]


def test_labels_of_three_numbers_get_a_warning_since_zero_may_mean_unrated(read):
    read(rated(1, -1, -1), method="kto")
    assert not read.warnings
    read(rated(1, -1, 0), method="kto")
    assert ["line 3: the labels have both 0 and -1" in warning for warning in read.warnings] == [True]


def test_sft_names_kto_where_it_refuses_a_thumb_down(read):
    with pytest.raises(InvalidData, match=r"line 2: .* with method: kto"):
        read(rated(True, False))


def test_a_template_makes_a_label_of_stars(read):
    source = {"columns": {"prompt": "q", "completion": "a"}, "templates": {"label": "{{ stars | int > 3 }}"}}
    read("q,a,stars\n2+2?,four,5\n2+2?,five,2\n", name="rows.csv", source=source, method="kto")
    assert labels(read) == [True, False]


@pytest.mark.parametrize("value", [4, 0.5, "", "maybe", [True]])
def test_any_other_label_is_refused_by_its_line(read, value):
    with pytest.raises(InvalidData, match=r"rows.jsonl, line 2: the column label should be true or false"):
        read(rated(True, value), method="kto")


def test_a_row_without_a_label_is_refused_by_its_line(read):
    with pytest.raises(InvalidData, match=r"line 2: .*'label' \(null\)"):
        read(rated(True, None), method="kto")


def test_a_row_without_a_prompt_is_refused_by_the_files_name_for_that(read):
    with pytest.raises(InvalidData, match=r"line 1: the row has no prompt, which is in one of the columns question, "):
        read(lines({"completion": "four", "label": 1}), source={"columns": {"prompt": "question"}}, method="kto")


def test_a_truncated_row_keeps_its_label(read):
    read(rated(False), method="kto", maxLength=27, overlong="truncate")
    assert (labels(read), read.counts.truncated) == ([False], 1)


@pytest.mark.parametrize(
    ("good", "bad", "kto", "advice"),
    [
        (5, 5, {}, None),
        (9, 3, {}, "Set kto: {desirableWeight: 1, undesirableWeight: 3}."),
        (9, 3, {"undesirableWeight": 3}, None),
        (2, 5, {"undesirableWeight": 2}, "Set kto: {desirableWeight: 2.5, undesirableWeight: 1}."),
        (4, 0, {}, "needs both kinds"),
    ],
)
def test_the_review_counts_the_labels_and_warns_unless_the_weights_balance_them(read, good, bad, kto, advice):
    read(rated(*[True] * good, *[False] * bad), method="kto")
    spec = Spec.model_validate(manifest(method="kto", kto=kto)["spec"])
    review = KtoMethod.review(spec, Dataset(read.store, read.key))
    assert f"{good} desirable and {bad} undesirable" in review.notes[0]
    assert [advice in warning for warning in review.warnings] == ([True] if advice else [])


@pytest.mark.parametrize(("metric", "warns"), [("exactMatch", True), ("validJson", False)])
def test_the_review_warns_of_a_metric_that_would_expect_undesirable_answers(read, metric, warns):
    read(rated(True, False), method="kto")
    job = manifest(method="kto", data={"evalFraction": 0.2}, evaluation={"metrics": [{"name": metric}]})
    review = KtoMethod.review(Spec.model_validate(job["spec"]), Dataset(read.store, read.key))
    assert [metric in warning for warning in review.warnings] == [True] * warns
