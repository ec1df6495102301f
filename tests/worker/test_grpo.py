"""Training from rewards, under every engine and across interruptions."""

import json
import shutil
import signal
import statistics

import numpy as np
import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM

from finetune_worker.episodes.scoring import advantages_of
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.models import EXPERTS, WHOLE_BLOCKS, prompts, save_adapter, write_rows
from tests.support.reference import assert_same_run, assert_trained_on_its_episodes, plain_curve
from tests.support.trial import TWO, send

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

LORA = {"rank": 2, "alpha": 6}
LETTERS = {
    "name": "letters",
    "source": "def reward(prompt, completion, **row): return sum(map(str.isalpha, completion))",
}
DIGITS = {
    "name": "digits",
    "weight": -0.5,
    "source": "def reward(prompt, completion, bonus): return bonus * sum(map(str.isdigit, completion)) + len(prompt)",
}


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", prompts(8))

    def make(model=None, /, grpo=None, training=None, data=None, **spec):
        grpo = {"generations": 3, "maxNewTokens": 8, "temperature": 0.8, "rewards": [LETTERS, DIGITS], **(grpo or {})}
        training, data = {"batchSize": 3, "maxSteps": 5, **(training or {})}, {"shuffle": False, **(data or {})}
        return make_trial(model, rows, method="grpo", grpo=grpo, training=training, data=data, **spec)

    return make


def assert_as_the_plain_loop(trial):
    """The loss is near zero, so it is compared absolutely."""
    losses, norms = zip(*plain_curve(trial.spec()), strict=True)
    assert [loss for loss, _ in trial.curve] == pytest.approx(losses, abs=1e-5)
    assert [norm for _, norm in trial.curve] == pytest.approx(norms, rel=1e-3)
    assert min(norms) > 0


def megatron(**degrees):
    return {"type": "megatron", "parallelism": degrees}


@pytest.mark.parametrize(
    ("strategy", "nodes", "lora", "beta"),
    [
        first_of_kind({"type": "ddp"}, 1, LORA, 0.0, id="ddp-lora"),
        first_of_kind({"type": "fsdp"}, TWO, None, 0.5, id="fsdp-full-beta"),
        in_matrix({"type": "ddp"}, 3, None, 0.5, id="ddp-full-beta"),
        in_matrix({"type": "ddp"}, TWO, LORA, 0.5, id="ddp-lora-beta"),
        in_matrix({"type": "fsdp"}, 3, LORA, 0.0, id="fsdp-lora"),
        in_matrix({"type": "deepspeed"}, TWO, None, 0.0, id="zero-2-full"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, TWO, LORA, 0.5, id="zero-3-lora-beta"),
        in_matrix({"type": "megatron-fsdp"}, TWO, None, 0.5, id="megatron-fsdp-full-beta"),
        in_matrix(megatron(tensor=2), 2, LORA, 0.5, id="megatron-tensor-lora-beta"),
        in_matrix(megatron(pipeline=2), 4, None, 0.5, id="megatron-pipeline-data-full-beta"),
    ],
)
def test_it_samples_and_trains_as_the_plain_loop(trial_of, strategy, nodes, lora, beta):
    trial = trial_of(lora=lora, strategy={**strategy, "microBatchTokens": 120}, grpo={"beta": beta})
    trial.finish(nodes)
    assert_as_the_plain_loop(trial)
    assert all(("kl" in line) == bool(beta) for line in trial.metrics)
    assert not beta or trial.metrics[0]["kl"] < 1e-9 < trial.metrics[-1]["kl"]


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("mistral", {"sliding_window": 12}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("gemma2", {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 1.0}),
        ("gpt2", {"head_dim": None, "num_key_value_heads": None}),
        ("bloom", {"head_dim": None}),
        ("mamba", {"head_dim": None}),
    ],
)
def test_other_families(trial_of, tiny_model, family, config):
    trial = trial_of(tiny_model(family, **config), grpo={"beta": 0.5}, training={"maxSteps": 3})
    trial.finish()
    assert_as_the_plain_loop(trial)


@pytest.mark.matrix
@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@pytest.mark.parametrize("start", ["adapter", "nf4"])
def test_the_reference_is_the_model_at_step_0_however_that_is_held(trial_of, tiny_model, tmp_path, start, engine):
    base = tiny_model(**WHOLE_BLOCKS)
    model = {"adapter": {"path": str(save_adapter(tmp_path, base))}}
    model |= {"quantization": "nf4"} if start == "nf4" else {}
    trial = trial_of(base, model=model, grpo={"beta": 0.5}, strategy={"type": engine})
    trial.finish(TWO)
    assert_as_the_plain_loop(trial)


@pytest.mark.parametrize("value", [0.0, 0.1, -7.3, 1e90])
def test_equal_rewards_give_no_advantage(value):
    advantages = advantages_of(np.array([[value] * 3, [1.0, 2.0, 6.0]]))
    assert advantages.tolist() == [[0, 0, 0], pytest.approx([each / (7**0.5 + 1e-4) for each in (-2, -1, 3)])]


def test_a_run_of_equal_rewards_has_no_loss_and_no_gradient(trial_of):
    trial = trial_of(grpo={"rewards": [{"name": "flat", "source": "reward = lambda bonus: bonus / 10"}]})
    warnings = {notice.reason: notice.message for notice in trial.finish(TWO).report.notices}
    assert "The rewards differ only between rows" in warnings["NoRewardSpread"]
    assert "grpo.maxNewTokens (8)" in warnings["CompletionsCutOff"]
    assert trial.curve == [(0, 0)] * 5
    assert [line["reward"] for line in trial.metrics[:3]] == pytest.approx([0.1, 0.1, 0.05])


def test_rewards_lengths_samples_and_held_out_reward_are_recorded(trial_of, tmp_path):
    held_out = write_rows(tmp_path / "held-out.jsonl", [{"prompt": "a", "bonus": 0}, {"prompt": "bcd", "bonus": 0}])
    data = {"eval": [{"path": str(held_out)}], "maxLength": 64}
    trial = trial_of(data=data, grpo={"rewards": [DIGITS], "maxNewTokens": 1000}, training={"batchSize": 2})
    report = trial.finish().report
    first, last = trial.metrics[0], trial.metrics[-1]
    samples = [json.loads(line) for line in (trial.folder / "samples/step-00000001.jsonl").read_bytes().splitlines()]
    rows = [row for row in prompts(2) for _ in range(3)]
    values = [
        row["bonus"] * sum(map(str.isdigit, sample["completion"])) + len(row["prompt"])
        for row, sample in zip(rows, samples, strict=True)
    ]

    assert [(sample["prompt"], sample["rewards"]["digits"]) for sample in samples] == [
        (row["prompt"], value) for row, value in zip(rows, values, strict=True)
    ]
    assert (first["rewards"]["digits"], -2 * first["reward"]) == pytest.approx([statistics.mean(values)] * 2)
    assert first["completionLength"] == first["supervisedTokens"] / 6
    assert 5 * 64 < first["tokens"] <= 6 * 64
    assert (last["evalReward"], last["evalLoss"], report.evaluation.loss) == (-1, 1, 1)
    assert report.progress.reward == last["reward"]
    assert (trial.folder / "samples/step-00000005.jsonl").exists()


NOISY = {
    "name": "noisy",
    "source": "import random\ndef reward(completion): return random.random() + hash(completion) % 3",
}


@pytest.mark.parametrize(
    "strategy",
    [
        first_of_kind({"type": "ddp"}, id="ddp"),
        *(in_matrix({"type": engine}, id=engine) for engine in ("fsdp", "deepspeed", "megatron", "megatron-fsdp")),
    ],
)
def test_interrupted_it_equals_the_undisturbed_run(trial_of, tiny_model, strategy):
    settings = {"lora": LORA, "strategy": strategy, "data": {"shuffle": True}, "output": {"snapshotEverySteps": 2}}
    settings |= {"grpo": {"beta": 0.1, "rewards": [LETTERS, NOISY]}, "training": {"maxSteps": 14}}
    undisturbed, trial, loaded = trial_of(**settings), trial_of(**settings), []

    def load_a_snapshot(_report):
        if not loaded and (done := sorted(trial.folder.glob("snapshots/*/adapter_config.json"))):
            loaded.append(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), done[0].parent))
            assert not (trial.folder / "result.json").exists()

    undisturbed.finish(TWO)
    trial.run_until(3, TWO)
    trial.attempt(TWO, 7, send(signal.SIGKILL), on_report=load_a_snapshot)
    trial.finish(TWO)
    assert_same_run(trial, undisturbed)
    assert [line["rewards"] for line in trial.metrics] == [line["rewards"] for line in undisturbed.metrics]
    assert loaded


@pytest.mark.matrix
def test_steps_that_are_done_again_call_no_reward_again(trial_of, tmp_path):
    source = (
        f"def reward(completion):\n    open({str(tmp_path / 'calls')!r}, 'a').write('.')\n    return len(completion)"
    )
    trial = trial_of(grpo={"rewards": [{"name": "counted", "source": source}]})
    trial.finish()
    curve, calls = trial.curve, (tmp_path / "calls").read_text()
    for name in ("checkpoints", "writers"):
        shutil.rmtree(trial.folder / name)
    (trial.folder / "result.json").unlink()
    trial.finish()
    assert (trial.curve, (tmp_path / "calls").read_text()) == (curve, calls)
    assert {line["attempt"] for line in trial.metrics} == {2}


@pytest.mark.matrix
def test_single_completions_may_be_stale_too(trial_of):
    trial = trial_of(grpo={"maxStaleness": 1}, lora=LORA, training={"learningRate": 0.01})
    trial.finish(TWO)
    assert_trained_on_its_episodes(trial)
    assert max(line["staleness"] for line in trial.metrics) == 1


@pytest.mark.matrix
def test_it_resumes_under_other_engines_and_sizes_with_the_same_reference(trial_of):
    trial = trial_of(lora=LORA, grpo={"beta": 0.5}, training={"maxSteps": 7})
    trial.run_until(2, strategy={"type": "ddp"})
    trial.run_until(4, 2, strategy=megatron(tensor=2))
    trial.finish(3, strategy={"type": "deepspeed"})
    assert_as_the_plain_loop(trial)


@pytest.mark.parametrize(
    ("strategy", "config"),
    [
        first_of_kind(megatron(expert=2), {"family": "qwen3_moe", **EXPERTS}, id="experts"),
        in_matrix({"type": "ddp", "precision": "bf16"}, {}, id="bf16"),
        in_matrix({"type": "fsdp", "precision": "fp16"}, {}, id="fp16"),
    ],
)
def test_an_adapter_learns_to_raise_its_reward(trial_of, tiny_model, strategy, config):
    # A frozen head with larger rows leaves an adapter more room.
    model = tiny_model(**config, initializer_range=0.3, tie_word_embeddings=False)
    grpo = {"rewards": [LETTERS], "generations": 16, "maxNewTokens": 2, "temperature": 1.0}
    training = {"maxSteps": 24, "learningRate": 0.02, "batchSize": 4, "schedule": "constant"}
    trial = trial_of(model, lora={"rank": 4}, strategy=strategy, grpo=grpo, training=training)
    trial.finish(2)
    rewards = [line["reward"] for line in trial.metrics]
    assert statistics.mean(rewards[-4:]) > 1.5 * statistics.mean(rewards[:4])


def test_a_reward_that_fails_on_one_rank_ends_the_job_by_name_and_row_with_its_steps_saved(trial_of):
    source = f"def reward(prompt):\n    return 1 / (prompt != {prompts(8)[5]['prompt']!r})"
    trial = trial_of(grpo={"rewards": [LETTERS, {"name": "picky", "source": source}]}, strategy={"type": "fsdp"})
    ended = trial.attempt(TWO)
    assert (ended.outcome.kind, ended.outcome.reason, ended.report.checkpoint.step) == ("Invalid", "InvalidReward", 1)
    assert "The reward picky raised ZeroDivisionError at its line 2 (division by zero) for " in ended.outcome.message
    assert "prompts.jsonl, line 6." in ended.outcome.message
