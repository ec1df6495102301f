"""Learning from single ratings, under every engine and across interruptions."""

import signal
import statistics

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.cases import ENGINE_MODULES, one_and_the_matrix
from tests.support.method_cases import ENGINE_CASES, LORA
from tests.support.models import write_rows
from tests.support.plain_methods import Kto, tokens_of
from tests.support.ratings import ratings
from tests.support.reference import assert_parity, assert_same_run, plain_curve, plain_run
from tests.support.trial import TWO, send
from tests.worker.test_dpo import reference_files

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

# An epoch's last step has a single row.
ROWS, KTO = ratings(21), {"beta": 0.3, "desirableWeight": 0.8, "undesirableWeight": 1.5}


@pytest.fixture(scope="module")
def trial_of(make_trial, tmp_path_factory):
    rows = write_rows(tmp_path_factory.mktemp("ratings") / "ratings.jsonl", ROWS)

    def make(model=None, /, data=None, kto=KTO, **spec):
        return make_trial(model, rows, method="kto", kto=kto, data={"shuffle": False, **(data or {})}, **spec)

    return make


@pytest.mark.parametrize(("strategy", "nodes", "lora"), ENGINE_CASES)
def test_it_trains_as_the_plain_loop(trial_of, strategy, nodes, lora):
    trial = trial_of(lora=lora, strategy={**strategy, "microBatchTokens": 300}, training={"maxSteps": 8})
    trial.finish(nodes)
    assert_parity(trial.curve, plain_curve(trial.spec()))
    divergences = [line["kl"] for line in trial.metrics]
    assert (divergences[0], divergences[4], min(divergences)) == (0, 0, 0)
    assert max(divergences) > 0


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("family", "config"), [("mistral", {"sliding_window": 12}), ("lfm2", {"layer_types": ["conv", "full_attention"]})]
)
def test_other_families(trial_of, tiny_model, family, config):
    trial = trial_of(tiny_model(family, **config), lora=LORA)
    trial.finish(TWO)
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.matrix
def test_it_trains_as_trl_given_the_same_tokens(trial_of, tiny_model, tmp_path):
    from datasets import Dataset
    from trl import KTOConfig, KTOTrainer

    class OnTokens(KTOTrainer):
        def _prepare_dataset(self, dataset, *_):
            return dataset

    trial = trial_of(training={"batchSize": 3, "schedule": "constant", "maxSteps": 7})
    trial.finish()
    tokenizer, rows = AutoTokenizer.from_pretrained(tiny_model()), []
    for row in ROWS:
        chat = [*row["prompt"], {"role": "assistant", "content": row["completion"]}]
        ids, labels = tokens_of(tokenizer, chat, last_only=True)
        start = labels.count(-100)
        rows.append({"prompt_ids": ids[:start], "completion_ids": ids[start:], "label": row["label"]})
    for index, row in enumerate(rows):
        row["KL_completion_ids"] = rows[index - 1 if index % 3 else index + 2]["completion_ids"]
    settings = {"per_device_train_batch_size": 3, "max_steps": 7, "learning_rate": 1e-3, "max_length": None}
    settings |= {"use_cpu": True, "bf16": False, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    settings |= {"beta": 0.3, "desirable_weight": 0.8, "undesirable_weight": 1.5, "lr_scheduler_type": "constant"}
    model, reference = (AutoModelForCausalLM.from_pretrained(tiny_model()) for _ in range(2))
    arguments = KTOConfig(str(tmp_path), **settings)
    peer = OnTokens(model, reference, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer)
    peer.train()
    logs = peer.state.log_history[:7]

    assert_parity(trial.curve, [(line["loss"], line["grad_norm"]) for line in logs])
    names = {"kl": "kl", "rewardMargin": "rewards/margins", "desirableReward": "rewards/chosen"}
    for ours, theirs in (names | {"undesirableReward": "rewards/rejected"}).items():
        assert [line[ours] for line in trial.metrics] == pytest.approx([line[theirs] for line in logs], abs=1e-3)


def test_held_out_rows_are_scored_in_batches_of_a_steps_size_on_any_number_of_ranks(trial_of, tmp_path):
    held_out = ratings(28)[21:]
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", held_out))}]}
    trial = trial_of(data=data, training={"batchSize": 2, "maxSteps": 4})
    trial.finish(3)
    spec = trial.spec()
    path = spec.model.path
    plain = Kto(spec, AutoTokenizer.from_pretrained(path), AutoModelForCausalLM.from_pretrained(path))
    plain.model = plain_run(spec)[1]
    with torch.no_grad():
        parts = [list(enumerate(held_out[start : start + 2])) for start in range(0, 7, 2)]
        losses = [loss.item() * len(part) for part in parts for loss in plain.losses(0, part)]
        good = [0.3 * plain.log_ratio(row["prompt"], row["completion"]).item() for row in held_out if row["label"]]
    expected = pytest.approx([statistics.mean(losses), statistics.mean(good)], abs=1e-4)
    assert [trial.metrics[-1]["evalLoss"], trial.metrics[-1]["evalDesirableReward"]] == expected
    assert all("label accuracy" in text for text in (trial.log, (trial.folder / "model/README.md").read_text()))


@pytest.mark.parametrize("engine", one_and_the_matrix("ddp", "fsdp", "deepspeed", "megatron", "megatron-fsdp"))
def test_interrupted_it_equals_the_undisturbed_run_and_scores_the_reference_once(trial_of, engine):
    settings = {"lora": LORA, "strategy": {"type": engine}, "data": {"shuffle": True}, "training": {"maxSteps": 12}}
    undisturbed, trial = (trial_of(**settings) for _ in range(2))
    undisturbed.finish(TWO)
    trial.run_until(3, TWO)
    stored = reference_files(trial)
    trial.attempt(TWO, 7, send(signal.SIGKILL))
    trial.finish(TWO)
    assert_same_run(trial, undisturbed)
    assert (reference_files(trial), len(stored)) == (stored, 2)


@pytest.mark.parametrize("engine", one_and_the_matrix("ddp", "fsdp", "deepspeed", "megatron", "megatron-fsdp"))
def test_a_run_of_many_epochs_starts_at_once_and_trains_alike_across_a_kill(trial_of, engine):
    training = {"schedule": "constant", "maxSteps": 10**9}
    undisturbed, trial = (trial_of(lora=LORA, strategy={"type": engine}, training=training) for _ in range(2))
    undisturbed.run_until(8, TWO)
    trial.run_until(2, TWO)
    trial.attempt(TWO, 5, send(signal.SIGKILL))
    trial.run_until(8, TWO)
    assert trial.curve[:8] == undisturbed.curve[:8]
    short = trial_of(lora=LORA, training=training | {"maxSteps": 8})
    assert_parity(trial.curve[:8], plain_curve(short.spec()))
    assert max(line["kl"] for line in trial.metrics[:8]) > 0
    assert len(reference_files(trial)) == 1


@pytest.mark.matrix
def test_a_continued_run_equals_an_undivided_one(trial_of):
    whole, first = (trial_of(lora=LORA, training={"schedule": "constant", "maxSteps": steps}) for steps in (8, 3))
    whole.finish()
    first.finish()
    training, parent = {"schedule": "constant", "maxSteps": 8}, {"path": str(first.folder)}
    second = trial_of(lora=LORA, training=training, continueFrom=parent)
    second.finish(TWO, strategy={"type": "fsdp"})
    assert_parity(second.curve[-5:], whole.curve[-5:])


@pytest.mark.matrix
def test_a_prompt_with_another_rows_answer_stays_within_the_models_positions(make_trial, tiny_model, tmp_path):
    long, short = "word " * 16, "a"
    rows = [{"prompt": long, "completion": short, "label": 1}, {"prompt": short, "completion": long, "label": 0}]
    model = tiny_model("gpt2", head_dim=None, num_key_value_heads=None, max_position_embeddings=128)
    trial = make_trial(model, write_rows(tmp_path / "rows.jsonl", rows), method="kto", training={"maxSteps": 3})
    trial.finish()
    assert trial.curve[-1][0] < trial.curve[0][0] == 0.5


@pytest.mark.simulated_cuda
@pytest.mark.parametrize("engine", one_and_the_matrix("fsdp", "ddp", "deepspeed", "megatron"))
def test_it_trains_on_simulated_gpus(trial_of, tmp_path, engine):
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", ratings(25)[21:]))}]}
    trial = trial_of(simulated_cuda=True, lora=LORA, data=data, training={"maxSteps": 2})
    trial.finish(2, strategy={"type": engine, "precision": "bf16"})
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.03, norm=0.05)
    assert {"_flash_attention_backward", "sigmoid"} <= trial.gpu_operations.keys()


@pytest.mark.matrix
@pytest.mark.simulated_cuda
def test_the_reference_is_swapped_in_on_simulated_gpus(make_trial, tmp_path):
    rows, spec = write_rows(tmp_path / "rows.jsonl", ROWS[:4]), {"method": "kto", "kto": KTO, "lora": LORA}
    trial = make_trial(None, rows, simulated_cuda=True, data={"shuffle": False}, training={"maxSteps": 4}, **spec)
    trial.finish(2, strategy={"type": "fsdp", "precision": "fp32"})
    assert_parity(trial.curve, plain_curve(trial.spec()))
    assert len(reference_files(trial)) == 1
