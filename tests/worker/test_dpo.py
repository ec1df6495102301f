"""Direct preference optimisation, under every engine and across interruptions."""

import math
import shutil
import signal

import pytest
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.method_cases import LORA, megatron
from tests.support.models import EXPERTS, pairs, save_adapter, write_rows
from tests.support.plain_methods import Dpo, answers_of
from tests.support.reference import assert_parity, assert_same_run, plain_curve, plain_run
from tests.support.trial import TWO, send

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

ROWS = pairs(22)


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("pairs") / "pairs.jsonl", ROWS)

    def make(model=None, /, data=None, **spec):
        return make_trial(model, rows, method="dpo", data={"shuffle": False, **(data or {})}, **spec)

    return make


@pytest.mark.parametrize("lora", [first_of_kind(LORA, id="lora"), in_matrix(None, id="full")])
@pytest.mark.parametrize(
    ("strategy", "nodes"),
    [
        first_of_kind({"type": "ddp"}, 1, id="ddp"),
        in_matrix({"type": "ddp"}, 3, id="ddp-3"),
        in_matrix({"type": "fsdp", "activationCheckpointing": "full"}, TWO, id="fsdp"),
        in_matrix({"type": "deepspeed"}, TWO, id="zero-2"),
        in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, TWO, id="zero-3"),
        in_matrix({"type": "megatron-fsdp"}, TWO, id="megatron-fsdp"),
        in_matrix(megatron(tensor=2), 2, id="megatron-tensor"),
        in_matrix(megatron(pipeline=2), 4, id="megatron-pipeline-data"),
    ],
)
def test_it_trains_as_the_plain_loop(trial_of, strategy, nodes, lora):
    trial = trial_of(lora=lora, strategy={**strategy, "microBatchTokens": 300}, training={"maxSteps": 12})
    trial.finish(nodes)
    assert trial.curve[0][0] == pytest.approx(math.log(2), abs=1e-6)
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.parametrize(
    ("family", "config", "engine"),
    [
        in_matrix("mistral", {"sliding_window": 12}, "fsdp", id="windowed"),
        first_of_kind("lfm2", {"layer_types": ["conv", "full_attention"]}, "fsdp", id="padded"),
        in_matrix("granite", {"logits_scaling": 4.0}, "ddp", id="logit-scaling"),
        in_matrix("gpt2", {"head_dim": None, "num_key_value_heads": None}, "ddp", id="with-dropout"),
        in_matrix("qwen3_moe", {**EXPERTS, "attention_dropout": 0.2}, "megatron", id="experts"),
    ],
)
def test_other_families(trial_of, tiny_model, family, config, engine):
    trial = trial_of(tiny_model(family, **config), lora=LORA, strategy={"type": engine}, dpo={"beta": 0.5})
    trial.finish(TWO)
    assert_parity(trial.curve, plain_curve(trial.spec()))


def test_the_reference_includes_the_adapter_that_it_starts_from_whose_dropout_is_off(trial_of, tiny_model, tmp_path):
    adapter = save_adapter(tmp_path, tiny_model(), lora_dropout=0.3)
    trial = trial_of(model={"adapter": {"path": str(adapter)}})
    assert [notice.reason for notice in trial.finish().report.notices] == ["DropoutIgnored"]
    assert trial.curve[0][0] == pytest.approx(math.log(2), abs=1e-6)
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.matrix
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision(trial_of, precision):
    trial = trial_of(lora=LORA, strategy={"precision": precision})
    trial.finish(TWO)
    assert trial.curve[0][0] == pytest.approx(math.log(2), abs=1e-4)
    assert [loss for loss, _ in trial.curve] == pytest.approx([loss for loss, _ in plain_curve(trial.spec())], rel=0.02)


@pytest.mark.matrix
def test_it_trains_as_trl_given_the_same_tokens(trial_of, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    class OnTokens(DPOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    trial = trial_of(training={"batchSize": 2, "schedule": "constant", "maxSteps": 11})
    trial.finish()
    tokenizer, rows = AutoTokenizer.from_pretrained(tiny_model()), []
    for row in ROWS:
        (ids, labels), (other, _) = answers_of(tokenizer, row)
        start = labels.count(-100)
        rows.append({"prompt_ids": ids[:start], "chosen_ids": ids[start:], "rejected_ids": other[start:]})
    settings = {
        "per_device_train_batch_size": 2,
        "max_steps": 11,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
    }
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny_model()) for _ in range(2))
    arguments = DPOConfig(str(tmp_path), train_sampling_strategy="sequential", **settings)
    peer = OnTokens(model, reference, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    peer.train()
    logs = peer.state.log_history[:11]

    assert_parity(trial.curve, [(line["loss"], line["grad_norm"]) for line in logs])
    for ours, theirs in (("rewardMargin", "rewards/margins"), ("rewardAccuracy", "rewards/accuracies")):
        expected = [line[theirs] for line in logs[1:]]
        assert [line[ours] for line in trial.metrics[1:]] == pytest.approx(expected, abs=1e-4)


def test_margin_and_accuracy_are_those_of_the_model_before_the_step_and_after_it_on_held_out_rows(trial_of, tmp_path):
    held_out = pairs(29)[22:]
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", held_out))}]}
    trial = trial_of(data=data, training={"schedule": "constant", "maxSteps": 4}, evaluation={"everySteps": 3})
    trial.finish(TWO)
    spec = trial.spec(training={"maxSteps": 3})
    plain = Dpo(
        spec, AutoTokenizer.from_pretrained(spec.model.path), AutoModelForCausalLM.from_pretrained(spec.model.path)
    )
    plain.model = plain_run(spec)[1]

    def figures(rows):
        margins = [plain.margin(row).item() for row in rows]
        sums = sum(margins), sum(margin > 0 for margin in margins), sum(math.log1p(math.exp(-m)) for m in margins)
        return pytest.approx([total / len(rows) for total in sums], abs=1e-4)

    assert [trial.metrics[3][name] for name in ("rewardMargin", "rewardAccuracy", "loss")] == figures(ROWS[15:20])
    assert [trial.metrics[2][name] for name in ("evalRewardMargin", "evalAccuracy", "evalLoss")] == figures(held_out)


def reference_files(trial):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in (trial.folder / "reference").iterdir()}


@pytest.mark.parametrize(
    "strategy",
    [
        first_of_kind({"type": "fsdp"}, id="fsdp"),
        *(in_matrix({"type": engine}, id=engine) for engine in ("ddp", "deepspeed", "megatron", "megatron-fsdp")),
    ],
)
def test_interrupted_it_equals_the_undisturbed_run_and_scores_the_reference_once(trial_of, tiny_model, strategy):
    settings = {"lora": LORA, "strategy": strategy, "data": {"shuffle": True}, "output": {"snapshotEverySteps": 2}}
    undisturbed, trial = (trial_of(training={"maxSteps": 16}, **settings) for _ in range(2))
    undisturbed.finish(TWO)
    trial.run_until(3, TWO)
    stored, loaded = reference_files(trial), []

    def load_a_snapshot(_report):
        if not loaded and (done := sorted(trial.folder.glob("snapshots/*/adapter_config.json"))):
            loaded.append(PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny_model()), done[0].parent))
            assert not (trial.folder / "result.json").exists()

    trial.attempt(TWO, 7, send(signal.SIGKILL), on_report=load_a_snapshot)
    trial.finish(TWO)
    assert_same_run(trial, undisturbed)
    assert (reference_files(trial), trial.log.count("Scoring the reference"), len(loaded)) == (stored, 1, 1)


def test_it_resumes_under_other_engines_and_sizes_with_the_same_reference(trial_of):
    trial = trial_of(lora=LORA, training={"maxSteps": 12})
    trial.run_until(4, strategy={"type": "ddp"})
    stored = reference_files(trial)
    trial.finish(TWO, strategy={"type": "deepspeed"})
    assert_parity(trial.curve, plain_curve(trial.spec()))
    assert reference_files(trial) == stored


@pytest.mark.parametrize("mishap", [first_of_kind("flipped", id="flipped"), in_matrix("gone", id="gone")])
def test_a_damaged_reference_is_made_again_of_the_model_at_step_0(trial_of, mishap):
    trial = trial_of()
    trial.run_until(4)
    ((path, (_, content)),) = reference_files(trial).items()
    middle = len(content) // 2
    path.write_bytes(content[:middle] + bytes([content[middle] ^ 64]) + content[middle + 1 :])
    if mishap == "gone":
        shutil.rmtree(path.parent)
    trial.finish()
    assert_parity(trial.curve, plain_curve(trial.spec()))
    assert trial.log.count("Scoring the reference") == 2
