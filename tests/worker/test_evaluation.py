"""Evaluation, the best checkpoint, snapshots and the model card, with real ranks."""

import json
import signal

import pytest
import torch
from huggingface_hub import ModelCard
from peft import AutoPeftModelForCausalLM
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.models import chats, write_rows
from tests.support.plain_methods import tokens_of
from tests.support.reference import assert_same_run
from tests.support.trial import TWO, send

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

HELD_OUT = chats(33)[22:]


@pytest.fixture(scope="module")
def evaluated(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("held-out") / "rows.jsonl", HELD_OUT)

    def make(model=None, /, **spec):
        return make_trial(model, **{"data": {"eval": [{"path": str(rows)}]}, "evaluation": {"everySteps": 3}, **spec})

    return make


@torch.no_grad()
def plain_figures(folder, load=AutoModelForCausalLM):
    model, tokenizer = load.from_pretrained(folder).eval(), AutoTokenizer.from_pretrained(folder)
    samples = [tuple(map(torch.tensor, tokens_of(tokenizer, row["messages"]))) for row in HELD_OUT]
    logits = torch.cat([model(input_ids=ids[None]).logits[0, :-1] for ids, _ in samples])
    labels = torch.cat([labels[1:] for _, labels in samples])
    hits = (logits.argmax(-1) == labels).sum() / (labels != -100).sum()
    return pytest.approx([torch.nn.functional.cross_entropy(logits, labels).item(), hits.item()], rel=1e-4)


def figures(trial):
    return {line["step"]: [line["evalLoss"], line["evalAccuracy"]] for line in trial.metrics if "evalLoss" in line}


def saved_steps(trial):
    return [int(checkpoint.name.split("-")[1]) for checkpoint in trial.checkpoints]


@pytest.mark.parametrize(
    "strategy",
    [
        first_of_kind({"type": "fsdp"}, id="fsdp"),
        in_matrix({"type": "ddp"}, id="ddp"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, id="zero-3"),
        in_matrix({"type": "megatron", "parallelism": {"tensor": 2}}, id="megatron-tensor"),
        in_matrix({"type": "megatron", "parallelism": {"pipeline": 2}}, id="megatron-pipeline"),
        in_matrix({"type": "megatron-fsdp"}, id="megatron-fsdp"),
    ],
)
def test_the_figures_are_those_of_each_snapshot_and_training_does_not_notice(make_trial, evaluated, strategy):
    training = {"learningRate": 1e-2}
    trial = evaluated(strategy=strategy, training=training, output={"snapshotEverySteps": 3})
    report = trial.finish(2).report
    folders = {3: "snapshots/step-00000003", 6: "snapshots/step-00000006", 8: "model"}
    assert figures(trial) == {step: plain_figures(trial.folder / folder) for step, folder in folders.items()}
    assert [report.evaluation.loss, report.evaluation.accuracy] == figures(trial)[8]
    assert (report.evaluation.accuracy > 0, report.data.eval_rows) == (True, 11)
    unevaluated = make_trial(strategy=strategy, training=training)
    unevaluated.finish(2)
    assert_same_run(trial, unevaluated)


@pytest.mark.parametrize(
    ("strategy", "step"),
    [
        first_of_kind("fsdp", 3, id="fsdp"),
        in_matrix("ddp", 8, id="ddp-at-the-end"),
        in_matrix("deepspeed", 3, id="deepspeed"),
        in_matrix("megatron-fsdp", 8, id="megatron-fsdp-at-the-end"),
    ],
)
def test_a_stop_abandons_an_evaluation_which_the_next_attempt_makes_up_for(evaluated, tiny_model, strategy, step):
    spec = {"strategy": {"type": strategy}, "failurePolicy": {"gracePeriodSeconds": 12}}
    spec |= {"evaluation": {"everySteps": 3, "keepBest": False}}
    trial, undisturbed = (evaluated(tiny_model(attention_dropout=0.2), **spec) for _ in range(2))
    trial.sabotage({"rank": TWO - 1, "on": f"evaluating step {step}", "do": "block"})

    def is_in_it(report):
        return report.stage == "Training" and report.progress.step == step

    # The flag has travelled with this step already, so only an abandonment can end the attempt.
    assert trial.attempt(TWO, is_in_it, send(signal.SIGTERM)).outcome.kind == "Stopped"
    assert (saved_steps(trial), step in figures(trial)) == ([step], False)
    trial.sabotage()
    trial.finish(TWO)
    undisturbed.finish(TWO)
    assert_same_run(trial, undisturbed)
    assert figures(trial) == {step: pytest.approx(expected) for step, expected in figures(undisturbed).items()}


def test_the_best_checkpoint_outlives_newer_ones_and_a_resume(evaluated, tmp_path):
    # It learns one answer by heart, which soon does the held-out rows harm.
    rows = write_rows(tmp_path / "one.jsonl", chats(1))
    training = {"maxSteps": 24, "learningRate": 3e-2, "schedule": "constant"}
    trial = evaluated(training=training, checkpoint={"keep": 1})
    trial.settings["data"]["train"] = [{"path": str(rows)}]
    trial.sabotage({"on": "training step 20", "do": "die"})
    assert trial.attempt().outcome.kind == "Failed"
    trial.sabotage()
    evaluation = trial.finish().report.evaluation
    best = min(figures(trial), key=figures(trial).get)
    assert list(figures(trial)) == list(range(3, 25, 3))
    assert best < 18
    assert saved_steps(trial) == [best, 24]
    assert (evaluation.best.uri, evaluation.best_loss) == (str(trial.checkpoints[0]), figures(trial)[best][0])
    assert trial.finish().report.evaluation == evaluation


def test_a_snapshot_that_a_kill_cut_short_is_written_by_the_next_attempt(evaluated):
    spec = {"lora": {}, "output": {"snapshotEverySteps": 3}, "checkpoint": {"keep": 1, "everySteps": 1}}
    trial = evaluated(**spec, evaluation={"everySteps": 3, "keepBest": False}, training={"learningRate": 1e-2})
    trial.sabotage({"on": "writing snapshots/.*3/README.md", "do": "block"}, {"on": "training step 8", "do": "die"})
    assert trial.attempt().outcome.kind == "Failed"
    assert saved_steps(trial)[0] == 3
    assert not list(trial.folder.glob("snapshots/*/adapter_config.json"))
    trial.sabotage()
    trial.finish()
    for step in (3, 6):
        assert figures(trial)[step] == plain_figures(
            trial.folder / f"snapshots/step-{step:08}", AutoPeftModelForCausalLM
        )
    assert saved_steps(trial) == [8]


def test_the_card_has_the_results_and_keeps_a_users_text_as_text(evaluated, tmp_path):
    rows = write_rows(tmp_path / "a\n```\n# <b>é.jsonl", chats(4))
    trial = evaluated(lora={}, output={"merge": True})
    trial.settings["data"]["train"] = [{"path": str(rows)}]
    trial.finish()
    for folder, library in (("model", "peft"), ("merged", "transformers")):
        card = ModelCard.load(trial.folder / folder / "README.md")
        assert card.data.library_name == library
        assert f"| Held-out loss | {figures(trial)[8][0]:.4f} |" in card.text
        settings = json.loads(card.text.split("```json\n")[1].split("\n```")[0])
        assert (settings["data"]["train"][0]["path"], settings["lora"]["rank"]) == (str(rows), 16)
