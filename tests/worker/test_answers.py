"""evaluation.metrics with real ranks: the generated answers, their scores, and the baseline."""

import json

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from finetune_worker.run.retention import best_in_folder
from finetune_worker.storage.folder_store import FolderStore
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.models import CHAT_TEMPLATE, chats, pairs, write_rows
from tests.support.reference import assert_same_run

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.preload(*ENGINE_MODULES)]

HELD_OUT = [row | {"team": index} for index, row in enumerate(chats(5, seed=1))]
NEW_TOKENS = 6
EXACT = {"name": "exactMatch"}
LENGTH = {"name": "length", "source": "def metric(completion, team): return len(completion) + team"}
BY_HEART = {"maxSteps": 60, "batchSize": 4, "learningRate": 0.02, "schedule": "linear"}


def answering_trial(make_trial, folder, model=None, /, evaluation=None, **spec):
    data = {"eval": [{"path": str(write_rows(folder / "held-out.jsonl", HELD_OUT))}]}
    evaluation = {"metrics": [EXACT, LENGTH], "maxNewTokens": NEW_TOKENS, **(evaluation or {})}
    return make_trial(model, data=data, evaluation=evaluation, **spec)


def answers(trial, step):
    return list(map(json.loads, (trial.folder / f"evaluations/step-{step:08}.jsonl").read_bytes().splitlines()))


def completions(trial, step):
    return [line["completion"] for line in answers(trial, step)]


def plain_answers(folder):
    load = AutoPeftModelForCausalLM if (folder / "adapter_config.json").exists() else AutoModelForCausalLM
    model, tokenizer, texts = load.from_pretrained(folder), AutoTokenizer.from_pretrained(folder), []
    for row in HELD_OUT:
        ids = torch.tensor([tokenizer.apply_chat_template(row["messages"][:-1], add_generation_prompt=True).input_ids])
        new = model.generate(input_ids=ids, do_sample=False, max_new_tokens=NEW_TOKENS)[0, ids.shape[1] :]
        texts.append(tokenizer.decode(new, skip_special_tokens=True))
    return texts


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        first_of_kind({"type": "fsdp"}, None, id="fsdp"),
        in_matrix({"type": "ddp"}, {"dropout": 0.2}, id="ddp-lora"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, {}, id="zero-3-lora"),
        in_matrix({"type": "megatron", "parallelism": {"tensor": 2}}, {}, id="megatron-tensor-lora"),
        in_matrix({"type": "megatron", "parallelism": {"pipeline": 2}}, None, id="megatron-pipeline"),
        in_matrix({"type": "megatron-fsdp"}, None, id="megatron-fsdp"),
    ],
)
def test_the_answers_are_those_of_the_base_and_of_the_export_and_training_does_not_notice(
    make_trial, tmp_path, tiny_model, strategy, lora
):
    spec = {"strategy": strategy, "lora": lora, "training": {"learningRate": 1e-2}}
    trial = answering_trial(make_trial, tmp_path, evaluation={"everySteps": 5}, **spec)
    evaluation = trial.finish(2).report.evaluation
    before, after = plain_answers(tiny_model()), plain_answers(trial.folder / "model")
    assert (completions(trial, 0), completions(trial, 8)) == (before, after)
    assert before != after
    for figures, step in ((evaluation.baseline.metrics, 0), (evaluation.metrics, 8)):
        lengths = [len(line["completion"]) + team for team, line in enumerate(answers(trial, step))]
        assert figures == {"exactMatch": 0, "length": pytest.approx(sum(lengths) / 5)}
    assert evaluation.baseline.loss > evaluation.loss
    assert {line["step"]: line["evalMetrics"] for line in trial.metrics if "evalMetrics" in line}.keys() == {5, 8}
    first = answers(trial, 8)[0]
    assert (first["row"], first["prompt"], first["expected"]) == (
        f"{tmp_path}/held-out.jsonl, line 1",
        HELD_OUT[0]["messages"][:-1],
        HELD_OUT[0]["messages"][-1]["content"],
    )
    unevaluated = make_trial(**spec)
    unevaluated.finish(2)
    assert_same_run(trial, unevaluated)


def test_exact_match_counts_right_answers_where_token_accuracy_flatters(make_trial, tmp_path):
    (tmp_path / "train.csv").write_text("text,label\na,billing\nb,shipping\nc,returns\nd,1.50\n")
    (tmp_path / "test.csv").write_text("text,label\na,billing\nb,shopping\nc,returns\nd,1.50\n")
    templates = {"system": "Sort.", "prompt": "{{ text }}", "completion": "{{ label }}"}
    data = {
        split: [{"path": str(tmp_path / name), "templates": templates}]
        for split, name in (("train", "train.csv"), ("eval", "test.csv"))
    }
    shape = {
        "name": "shape",
        "source": "def metric(prompt, expected, text, label): return (prompt, expected) == (text, label)",
    }
    trial = make_trial(data=data, evaluation={"metrics": [EXACT, shape]}, training=BY_HEART | {"maxSteps": 100})
    evaluation = trial.finish().report.evaluation
    assert (evaluation.baseline.metrics, evaluation.metrics) == (
        {"exactMatch": 0, "shape": 1},
        {"exactMatch": 0.75, "shape": 1},
    )
    assert evaluation.accuracy > 0.85
    assert [
        (line["expected"], line["completion"]) for line in answers(trial, 100) if not line["metrics"]["exactMatch"]
    ] == [("shopping", "shipping")]
    assert "| Held-out `exactMatch` | 0.7500 |" in (trial.folder / "model/README.md").read_text()
    assert "token accuracy" in trial.log


@pytest.mark.matrix
def test_reasoning_and_the_form_of_a_tool_call_do_not_spoil_a_right_answer(make_trial, tiny_model, tmp_path):
    calls = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}"
    thought = "{% if m.role == 'assistant' %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    model = tiny_model(template=CHAT_TEMPLATE.replace("{{ m.content }}", f"{thought}{{{{ m.content }}}}{calls}"))
    call = {"type": "function", "function": {"name": "f", "arguments": '{"x": 1}'}}
    replies = {"a": {"content": "yes", "reasoning_content": "hm"}, "b": {"content": "", "tool_calls": [call]}}
    rows = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", **reply}]}
        for text, reply in replies.items()
    ]
    path = write_rows(tmp_path / "rows.jsonl", rows)
    evaluation = {"metrics": [EXACT, {"name": "toolCallMatch"}], "maxNewTokens": 80}
    trial = make_trial(model, path, data={"eval": [{"path": str(path)}]}, evaluation=evaluation)
    report = trial.finish(training=BY_HEART | {"maxSteps": 200}).report
    assert report.evaluation.metrics == {"exactMatch": 1, "toolCallMatch": 1}
    assert report.evaluation.baseline.metrics == {"exactMatch": 0, "toolCallMatch": 0.5}
    assert answers(trial, 200)[0]["rawCompletion"] == "<think>hm</think>yes"

    data = {"eval": [{"path": str(path)}]}
    rewarded = make_trial(
        trial.folder / "model", path, data=data, evaluation=evaluation, training={"maxSteps": 1}, **GRPO
    )
    assert rewarded.finish().report.evaluation.baseline.metrics == {"exactMatch": 1, "toolCallMatch": 1}


@pytest.mark.matrix
def test_a_raw_completion_may_spell_its_stop_token(make_trial, tmp_path):
    source = {
        "path": str(write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b<|end|>"}])),
        "raw": True,
    }
    trial = make_trial(data={"train": [source], "eval": [source]}, evaluation={"metrics": [EXACT]}, training=BY_HEART)
    assert trial.finish().report.evaluation.metrics == {"exactMatch": 1}


def test_the_metric_picks_the_best_checkpoint_and_can_be_added_in_mid_run(make_trial, tmp_path, tiny_model):
    # It rises with each call, so the first evaluation has the lowest.
    counter = {
        "name": "callErrorRate",
        "source": "import itertools\ncalls = itertools.count()\nmetric = lambda: next(calls)",
    }
    trial = make_trial(data={"evalFraction": 0.2}, checkpoint={"keep": 1}, training={"maxSteps": 10})
    trial.run_until(2)
    ended = trial.finish(evaluation={"everySteps": 3, "metrics": [counter], "best": "callErrorRate", "maxNewTokens": 2})
    evaluation = ended.report.evaluation
    assert (evaluation.best.step, evaluation.best_metrics) == (3, {"callErrorRate": 5.5})
    assert evaluation.best_loss > evaluation.loss
    assert evaluation.baseline.metrics == {"callErrorRate": 1.5}
    assert [int(path.name.split("-")[1]) for path in trial.checkpoints] == [3, 10]
    assert best_in_folder(FolderStore(trial.folder)).step == 3
    rows = chats(22)
    for line in answers(trial, 10):
        assert line["expected"] == rows[int(line["row"].split()[-1]) - 1]["messages"][-1]["content"]
    assert [notice.reason for notice in trial.finish(evaluation={"metrics": [EXACT]}).report.notices] == [
        "MetricsIgnored"
    ]


def test_a_metric_that_raises_costs_no_step_and_a_resume_keeps_the_baseline(make_trial, tmp_path):
    late = "import itertools\ncalls = itertools.count()\ndef metric(): return 1 / (next(calls) < 3)"
    trial = answering_trial(make_trial, tmp_path, evaluation={"metrics": [{"name": "late", "source": late}]})
    ended = trial.attempt(2)
    assert ended.outcome.reason == "InvalidMetric"
    assert "The metric late raised ZeroDivisionError at its line 3" in ended.outcome.message
    assert (ended.report.evaluation.step, ended.report.evaluation.baseline.metrics) == (0, {"late": 1})
    assert (len(trial.metrics), ended.report.checkpoint.step) == (8, 8)
    (tmp_path / "held-out.jsonl").unlink()
    trial.settings["evaluation"]["metrics"] = [EXACT]
    report = trial.finish(assignment={"run_id": ended.report.run_id}).report
    assert report.evaluation.baseline.loss == pytest.approx(ended.report.evaluation.baseline.loss)
    assert trial.metrics[-1]["evalMetrics"] == {"exactMatch": 0}


REWARD = {"rewards": [{"name": "long", "source": "reward = lambda completion: len(completion)"}], "maxNewTokens": 4}
GRPO = {"method": "grpo", "grpo": REWARD}
ASKED = [{"role": "user", "content": "a"}]


@pytest.mark.parametrize(
    ("spec", "row", "shown"),
    [
        in_matrix({"method": "dpo"}, pairs(1)[0], (pairs(1)[0]["prompt"], pairs(1)[0]["chosen"]), id="dpo"),
        first_of_kind(GRPO, {"prompt": "a", "answer": 7}, ("a", "7"), id="grpo"),
        in_matrix(
            GRPO,
            {"messages": [*ASKED, {"role": "assistant", "content": "b"}]},
            (ASKED, "b"),
            id="grpo-conversation",
        ),
        in_matrix(
            GRPO,
            {"prompt": ASKED, "completion": [{"role": "assistant", "content": "4"}]},
            (ASKED, "4"),
            id="grpo-turns",
        ),
        in_matrix(
            GRPO,
            {"messages": [*ASKED, {"role": "assistant", "content": "b"}, *ASKED], "answer": "c"},
            ([*ASKED, {"role": "assistant", "content": "b"}, *ASKED], "c"),
            id="grpo-earlier-answer",
        ),
        in_matrix(
            {}, {"prompt": "a", "completion": "<think>hm</think>\n\n{}"}, ("a", "{}"), id="reasoning-in-the-text"
        ),
        in_matrix({}, {"instruction": "a", "input": "b", "output": "c"}, ("a\n\nb", "c"), id="alpaca"),
        in_matrix(GRPO, {"prompt": "a"}, "has no answer for the metric", id="no-answer"),
        in_matrix({}, {"text": "a b c"}, "line 1: the row is plain text", id="text"),
    ],
)
def test_each_kind_of_row_has_its_prompt_and_answer_or_is_refused(make_trial, tmp_path, spec, row, shown):
    path = write_rows(tmp_path / "rows.jsonl", [row])
    settings = {"data": {"eval": [{"path": str(path)}]}, "evaluation": {"metrics": [EXACT], "maxNewTokens": 2}}
    trial = make_trial(None, path, training={"maxSteps": 1}, **settings, **spec)
    if isinstance(shown, str):
        assert shown in trial.attempt().outcome.message
    else:
        trial.finish()
        assert [(line["prompt"], line["expected"]) for line in answers(trial, 1)] == [shown]


@pytest.mark.matrix
def test_a_damaged_baseline_and_damaged_prompts_are_made_again(make_trial, tmp_path):
    trial = answering_trial(make_trial, tmp_path)
    baseline = trial.run_until(3).report.evaluation.baseline
    for file in (*trial.folder.glob("data/*-prompts.json"), trial.folder / "evaluations/baseline.json"):
        file.write_text(json.dumps(json.loads(file.read_text()) | {"loss": 0, "prompts": []}))
    assert trial.finish().report.evaluation.baseline == baseline
    assert len(answers(trial, 8)) == 5
