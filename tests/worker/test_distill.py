"""Learning from a teacher's scores for the student's own samples, under every engine and across interruptions."""

import json
import shutil
import signal

import pytest
import torch
from transformers import AutoTokenizer

from tests.support.cases import ENGINE_MODULES, one_and_the_matrix
from tests.support.method_cases import ENGINE_CASES, LORA
from tests.support.models import prompts, save_tiny_model, write_rows
from tests.support.plain_methods import Distill, stored_episodes
from tests.support.reference import assert_parity, assert_same_run, plain_curve, plain_run
from tests.support.trial import TWO, send

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("teacher"), "qwen2", seed=5, num_hidden_layers=3)


@pytest.fixture(scope="module")
def trial_of(make_trial, teacher, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts(8))

    def make(teacher=teacher, training=None, data=None, **spec):
        distill = {"teacher": {"path": str(teacher)}, "generations": 2, "maxNewTokens": 8, "temperature": 0.8}
        training, data = {"batchSize": 3, "maxSteps": 5, **(training or {})}, {"shuffle": False, **(data or {})}
        return make_trial(None, rows, method="distill", distill=distill, training=training, data=data, **spec)

    return make


def assert_as_the_plain_loop(trial):
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=1e-3)
    assert [line["reverseKl"] for line in trial.metrics] == pytest.approx([loss for loss, _ in trial.curve], abs=1e-5)


@pytest.mark.parametrize(("strategy", "nodes", "lora"), ENGINE_CASES)
def test_it_samples_and_trains_as_the_plain_loop(trial_of, strategy, nodes, lora):
    trial = trial_of(lora=lora, strategy={**strategy, "microBatchTokens": 120})
    assert not trial.finish(nodes).report.notices
    assert_as_the_plain_loop(trial)
    assert "reward" not in trial.metrics[0]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": None}),
        ("llama", {"vocab_size": 512}),
    ],
    ids=["padded", "capped", "spare-embeddings"],
)
def test_the_teacher_may_be_of_another_kind_than_the_student(trial_of, tiny_model, family, config):
    trial = trial_of(tiny_model(family, **config), training={"maxSteps": 2})
    trial.finish(TWO)
    assert_as_the_plain_loop(trial)


@pytest.mark.matrix
def test_rollout_replicas_sample_for_it(trial_of):
    trial = trial_of(lora=LORA, rollouts={"replicas": 1}, training={"maxSteps": 3})
    trial.finish(TWO)
    assert_as_the_plain_loop(trial)


def test_the_held_out_divergence_is_that_of_the_trained_students_samples(trial_of, tmp_path):
    held_out = prompts(15)[8:]
    trial = trial_of(data={"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", held_out))}]})
    evaluation = trial.finish(TWO).report.evaluation
    spec, last = trial.spec(), trial.metrics[-1]
    plain = Distill(spec, AutoTokenizer.from_pretrained(spec.model.path), plain_run(spec)[1])
    with torch.no_grad():
        expected = sum(plain.losses("eval", list(enumerate(held_out)))).item()
    assert last["evalReverseKl"] == last["evalLoss"] == evaluation.loss == pytest.approx(expected, abs=1e-4)
    lengths = [len(episode.completion_ids) for episode in stored_episodes(trial.folder, 5, is_evaluation=True)]
    assert last["evalCompletionLength"] == sum(lengths) / 7
    assert f"| Held-out reverse KL | {last['evalLoss']:.4f} |" in (trial.folder / "model/README.md").read_text()


@pytest.mark.parametrize("engine", one_and_the_matrix("ddp", "fsdp", "deepspeed", "megatron", "megatron-fsdp"))
def test_interrupted_it_equals_the_undisturbed_run(trial_of, engine):
    settings = {"lora": LORA, "strategy": {"type": engine}, "data": {"shuffle": True}, "training": {"maxSteps": 8}}
    undisturbed, trial = (trial_of(**settings) for _ in range(2))
    undisturbed.finish(TWO)
    trial.run_until(2, TWO)
    trial.attempt(TWO, 5, send(signal.SIGKILL))
    trial.finish(TWO)
    assert_same_run(trial, undisturbed)


@pytest.mark.matrix
def test_a_continued_run_equals_an_undivided_one(trial_of):
    whole, first = (trial_of(training={"schedule": "constant", "maxSteps": steps}) for steps in (5, 2))
    whole.finish()
    first.finish()
    second = trial_of(training={"schedule": "constant"}, continueFrom={"path": str(first.folder)})
    second.finish(TWO)
    assert_parity(second.curve[-3:], whole.curve[-3:], loss=1e-3)


def test_a_teacher_whose_tokens_have_other_ids_is_refused_before_the_first_step(trial_of, teacher, tmp_path):
    other = shutil.copytree(teacher, tmp_path / "teacher")
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    trial = trial_of(other)
    outcome = trial.attempt().outcome
    assert (outcome.reason, trial.checkpoints) == ("InvalidModel", [])
    assert "distill.teacher" in outcome.message
    assert "2 tokens differ, such as 'a'" in outcome.message


@pytest.mark.matrix
def test_a_teacher_whose_context_is_too_short_is_refused(trial_of, tiny_model):
    outcome = trial_of(tiny_model(max_position_embeddings=16)).attempt().outcome
    assert outcome.reason == "InvalidModel"
    assert "has only 16 positions" in outcome.message


def test_a_run_does_not_go_on_with_another_teacher_at_the_same_path(trial_of, teacher, tmp_path):
    trial = trial_of(own := shutil.copytree(teacher, tmp_path / "teacher"), training={"maxSteps": 50})
    trial.run_until(1)
    save_tiny_model(own, "qwen2", seed=6, num_hidden_layers=3)
    outcome = trial.attempt().outcome
    assert outcome.reason == "RunMismatch"
    assert "distill.teacher" in outcome.message


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("engine", one_and_the_matrix("fsdp", "ddp", "deepspeed", "megatron"))
def test_it_trains_on_simulated_gpus(trial_of, tmp_path, engine):
    """In fp32, since rounding may change a sampled token, and so the whole step."""
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", prompts(10)[8:]))}]}
    trial = trial_of(simulated_cuda=True, lora=LORA, data=data, training={"maxSteps": 2})
    trial.finish(2, strategy={"type": engine, "precision": "fp32"})
    assert_as_the_plain_loop(trial)
    assert "searchsorted" in trial.gpu_operations
