"""DPO, GRPO and evaluation on simulated GPUs."""

import pytest

from tests.simulated_cuda.strategies import EACH_ENGINE, fsdp, megatron, zero
from tests.support.agents import agent_trial
from tests.support.models import pairs, prompts, write_rows
from tests.support.reference import assert_parity, assert_trained_on_its_episodes, plain_curve
from tests.worker.test_answers import answering_trial, completions, plain_answers
from tests.worker.test_evaluation import HELD_OUT, plain_figures

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.matrix]

LORA = {"rank": 2, "alpha": 6}
IN_ORDER = {"shuffle": False}
STRATEGIES = EACH_ENGINE | {
    "fsdp-offload": fsdp(offload="all"),
    "zero-3-offload": zero(3, offload="all"),
    "megatron-pipeline": megatron(pipeline=2),
}
LETTERS = {"name": "letters", "source": "def reward(completion, **row): return sum(map(str.isalpha, completion))"}
GRPO = {"generations": 3, "maxNewTokens": 8, "temperature": 0.8, "beta": 0.5, "rewards": [LETTERS]}

each_strategy = pytest.mark.parametrize("strategy", STRATEGIES.values(), ids=STRATEGIES)


@each_strategy
def test_dpo_trains_as_the_plain_loop(make_trial, tmp_path, strategy):
    rows, training = write_rows(tmp_path / "pairs.jsonl", pairs(15)), {"maxSteps": 3, "learningRate": 0.01}
    trial = make_trial(None, rows, simulated_cuda=True, method="dpo", data=IN_ORDER, training=training, lora=LORA)
    trial.finish(2, strategy=strategy | {"precision": "bf16", "microBatchTokens": 300})
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.02, norm=0.05)
    assert "_flash_attention_backward" in trial.gpu_operations


@pytest.fixture(scope="module")
def grpo_trial(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts(6))
    settings = {"method": "grpo", "grpo": GRPO, "data": IN_ORDER, "training": {"maxSteps": 2, "batchSize": 3}}
    return lambda **spec: make_trial(None, rows, simulated_cuda=True, **settings, **spec)


@each_strategy
def test_grpo_samples_and_trains_as_the_plain_loop(grpo_trial, strategy):
    """In fp32, since rounding may change a sampled token, and so the whole step."""
    trial = grpo_trial(strategy=strategy)
    trial.finish(2)
    losses, norms = zip(*plain_curve(trial.spec()), strict=True)
    assert [loss for loss, _ in trial.curve] == pytest.approx(losses, abs=1e-5)
    assert [norm for _, norm in trial.curve] == pytest.approx(norms, rel=1e-3)
    assert min(norms) > 0
    assert "argmax" in trial.gpu_operations


@pytest.mark.parametrize("strategy", EACH_ENGINE.values(), ids=EACH_ENGINE)
def test_grpo_in_bf16_begins_at_its_reference_and_has_a_gradient(grpo_trial, strategy):
    trial = grpo_trial(strategy=strategy | {"precision": "bf16"}, lora=LORA)
    trial.finish(2)
    assert trial.metrics[0]["kl"] == pytest.approx(0, abs=1e-4)
    assert all(norm > 0 for _, norm in trial.curve)
    assert trial.gpu_operations["_flash_attention_backward"] == {"bfloat16"}


@pytest.mark.parametrize(
    ("strategy", "staleness"), [(fsdp(), 0), (megatron(tensor=2), 0), (zero(2), 1)], ids=["fsdp", "megatron", "stale"]
)
def test_an_agents_episodes_are_trained_as_by_the_plain_loop(make_trial, tmp_path, strategy, staleness):
    grpo, training = {"maxStaleness": staleness, "beta": 0.5}, {"maxSteps": 2}
    trial = agent_trial(make_trial, tmp_path, simulated_cuda=True, grpo=grpo, training=training, strategy=strategy)
    trial.finish(2)
    assert_trained_on_its_episodes(trial)
    assert "searchsorted" in trial.gpu_operations


@each_strategy
def test_evaluation_gives_the_loss_of_the_exported_model(make_trial, tmp_path, strategy):
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", HELD_OUT))}]}
    trial = make_trial(simulated_cuda=True, data=data, training={"maxSteps": 2, "learningRate": 0.01})
    evaluation = trial.finish(2, strategy=strategy | {"precision": "bf16"}).report.evaluation
    loss, accuracy = plain_figures(trial.folder / "model").expected
    assert evaluation.loss == pytest.approx(loss, rel=2e-3)
    assert evaluation.accuracy == pytest.approx(accuracy, abs=0.02)


@each_strategy
def test_a_continued_job_answers_the_held_out_rows_as_its_export_does(make_trial, tmp_path, strategy):
    parent = make_trial(training={"maxSteps": 2})
    parent.finish()
    trial = answering_trial(make_trial, tmp_path, simulated_cuda=True, continueFrom={"path": str(parent.folder)})
    trial.finish(2, strategy=strategy, training={"maxSteps": 4})
    assert completions(trial, 2) == plain_answers(parent.folder / "model")
    assert completions(trial, 4) == plain_answers(trial.folder / "model")
