"""Every ZeRO stage trains as a plain transformers loop does, and shares its checkpoints with the other engines."""

import signal
import weakref

import pytest
import torch
from safetensors.torch import load_file

from tests.support.cases import first_of_kind, in_matrix
from tests.support.models import EXPERTS, SPECIAL_PATHS, write_rows
from tests.support.reference import assert_parity, assert_same_run, plain_curve
from tests.support.trial import send

pytestmark = [pytest.mark.gpu, pytest.mark.preload("finetune_worker.strategies.deepspeed")]

IN_ORDER = {"shuffle": False}
TRAINING = {"maxSteps": 20, "warmupSteps": 3, "weightDecay": 0.1}
LORA = {"rank": 2, "alpha": 6}
UNTIED = {"tie_word_embeddings": False}


def zero(stage, **more):
    """Returns settings under which a step takes two or three micro-batches, some of which are dummy ones."""
    return {"type": "deepspeed", "deepspeed": {"stage": stage}, "microBatchTokens": 150, **more}


def zero_stages(*first):
    return [(first_of_kind if stage in first else in_matrix)(stage, id=f"zero{stage}") for stage in (1, 2, 3)]


def assert_trains_as_the_plain_loop(make_trial, model, strategy, nodes, lora=None, training=TRAINING):
    trial = make_trial(model, data=IN_ORDER, training=training, lora=lora, strategy=strategy)
    trial.finish(nodes)
    assert_parity(trial.curve, plain_curve(trial.spec()))
    return trial


@pytest.mark.parametrize("stage", zero_stages(2, 3))
@pytest.mark.parametrize(
    ("nodes", "config", "lora"),
    [
        first_of_kind(3, {}, None, id="3-tied-full"),
        in_matrix(1, UNTIED, None, id="1-untied-full"),
        in_matrix(2, UNTIED, None, id="2-untied-full"),
        in_matrix(2, {}, LORA, id="2-tied-lora"),
    ],
)
def test_each_zero_stage(make_trial, tiny_model, stage, nodes, config, lora):
    assert_trains_as_the_plain_loop(make_trial, tiny_model(**config), zero(stage), nodes, lora)


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        in_matrix(zero(3), LORA, id="zero3-lora"),
        in_matrix(zero(3), None, id="zero3-full"),
        in_matrix(zero(3, activationCheckpointing="full"), LORA, id="zero3-lora-checkpointing"),
        in_matrix(zero(2), LORA, id="zero2-lora"),
        in_matrix(zero(1), None, id="zero1-full"),
    ],
)
def test_experts(make_trial, tiny_model, strategy, lora):
    assert_trains_as_the_plain_loop(make_trial, tiny_model("qwen3_moe", **EXPERTS, **UNTIED), strategy, 2, lora)


def test_a_view_of_a_released_weight_does_not_keep_it_in_memory():
    from finetune_worker.models.saved_views import weights_by_reference

    values = torch.arange(24.0).view(2, 3, 4)
    experts, hidden = torch.nn.Parameter(values.clone()), torch.ones(4, requires_grad=True)
    gathered = weakref.ref(experts.untyped_storage())
    with weights_by_reference():
        output = (hidden @ experts[1].T).sum()

    experts.data = torch.empty(0)
    assert gathered() is None
    experts.data = values.clone()
    output.backward()
    assert torch.equal(hidden.grad, values[1].sum(0))


@pytest.mark.parametrize("stage", zero_stages())
def test_adam_settings_without_clipping(make_trial, tiny_model, stage):
    training = {"maxGradNorm": 0, "adam": {"beta1": 0.8, "beta2": 0.95, "epsilon": 1e-3}}
    assert_trains_as_the_plain_loop(make_trial, tiny_model(), zero(stage), 2, training=training)


@pytest.mark.parametrize("stage", zero_stages(3))
def test_more_ranks_than_rows_and_than_a_tensor_has_elements(make_trial, tiny_model, stage):
    model = tiny_model("qwen3", head_dim=2)
    assert_trains_as_the_plain_loop(make_trial, model, zero(stage), 3, training={"batchSize": 1})


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        in_matrix(zero(2, offload="optimizer", activationCheckpointing="full"), LORA, id="zero2-both-lora"),
        first_of_kind(zero(3, offload="all", activationCheckpointing="full"), None, id="zero3-both"),
        in_matrix(zero(1, offload="optimizer", activationCheckpointing="full"), None, id="zero1-both"),
        in_matrix(zero(2, offload="optimizer"), None, id="zero2-optimizer"),
        in_matrix(zero(3, offload="optimizer"), None, id="zero3-optimizer"),
        in_matrix(zero(3, offload="all"), LORA, id="zero3-all-lora"),
    ],
)
def test_offload_and_activation_checkpointing(make_trial, tiny_model, strategy, lora):
    assert_trains_as_the_plain_loop(make_trial, tiny_model(), strategy, 2, lora)


@pytest.mark.parametrize("stage", [in_matrix(2, id="zero2"), first_of_kind(3, id="zero3")])
@pytest.mark.parametrize(
    "name", [(first_of_kind if name == "soft-caps" else in_matrix)(name, id=name) for name in SPECIAL_PATHS]
)
def test_a_model_that_needs_a_special_path(make_trial, tiny_model, name, stage):
    family, config, packs = SPECIAL_PATHS[name]
    trial = assert_trains_as_the_plain_loop(make_trial, tiny_model(family, **config), zero(stage), 2, training={})
    assert ("not packed" not in trial.log) == packs
    assert "in chunks" not in trial.log


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        first_of_kind(zero(1, precision="bf16"), None, id="zero1-bf16"),
        in_matrix(zero(2, precision="bf16"), LORA, id="zero2-bf16-lora"),
        in_matrix(zero(3, precision="bf16"), None, id="zero3-bf16"),
        in_matrix(zero(2, precision="bf16", offload="optimizer"), None, id="zero2-bf16-offload"),
        in_matrix(zero(1, precision="fp16"), LORA, id="zero1-fp16-lora"),
        in_matrix(zero(2, precision="fp16"), None, id="zero2-fp16"),
        in_matrix(zero(3, precision="fp16", offload="all"), LORA, id="zero3-fp16-lora-offload"),
    ],
)
def test_half_precision_stays_within_a_percent(make_trial, strategy, lora):
    trial = make_trial(data=IN_ORDER, training=TRAINING, lora=lora, strategy=strategy)
    trial.finish(2)
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.01, norm=0.05)
    assert trial.curve[0][0] != pytest.approx(plain_curve(trial.spec())[0][0], rel=1e-7)


@pytest.mark.parametrize("stage", zero_stages(3))
def test_master_weights_are_not_rounded_by_loading_or_resuming(make_trial, tiny_model, stage):
    trial = make_trial(training={"maxSteps": 2, "learningRate": 1e-9}, strategy=zero(stage, precision="bf16"))
    trial.run_until(1, 2)
    trial.finish(2)
    exported, base = (load_file(folder / "model.safetensors") for folder in (trial.folder / "model", tiny_model()))
    torch.testing.assert_close(exported, base, atol=1e-7, rtol=0)


@pytest.mark.parametrize("offload", [first_of_kind("none", id="resident"), in_matrix("optimizer", id="offloaded")])
@pytest.mark.parametrize("stage", zero_stages(2))
def test_an_fp16_overflow_skips_the_update_and_leaves_no_trace(make_trial, tmp_path, stage, offload):
    # With so few supervised tokens the first loss scales are too high. Every step has this one row.
    chat = [{"role": "user", "content": "step"}, {"role": "assistant", "content": "a"}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}])
    training = {"maxSteps": 10, "batchSize": 1, "schedule": "constant"}
    strategy = zero(stage, precision="fp16", offload=offload)
    trial = make_trial(None, rows, data=IN_ORDER, training=training, strategy=strategy)
    trial.finish(2)

    applied = [(loss, norm) for loss, norm in trial.curve if norm is not None]
    assert 3 <= len(applied) < 10
    assert_parity(applied, plain_curve(trial.spec())[: len(applied)], loss=0.01, norm=0.05)


@pytest.mark.parametrize(
    ("strategy", "lora"),
    [
        first_of_kind(zero(3), None, id="zero3"),
        in_matrix(zero(1), None, id="zero1"),
        in_matrix(zero(2, precision="bf16"), {**LORA, "dropout": 0.1}, id="zero2-bf16-lora"),
        in_matrix(zero(3, precision="fp16", offload="all"), None, id="zero3-fp16-offload"),
    ],
)
def test_an_interrupted_run_equals_an_undisturbed_one(make_trial, tiny_model, strategy, lora):
    model = tiny_model(attention_dropout=0.1)
    undisturbed, trial = (make_trial(model, training={"maxSteps": 12}, lora=lora, strategy=strategy) for _ in range(2))
    undisturbed.finish(3)
    assert trial.attempt(3, 2, send(signal.SIGTERM)).outcome.kind == "Stopped"
    trial.finish(3)
    assert_same_run(trial, undisturbed)


@pytest.mark.parametrize(
    ("stage", "lora"),
    [in_matrix(2, None, id="zero2"), in_matrix(1, LORA, id="zero1-lora"), in_matrix(3, None, id="zero3")],
)
def test_resumes_from_fsdp_and_into_ddp_at_other_sizes(make_trial, stage, lora):
    trial = make_trial(data=IN_ORDER, training=TRAINING, lora=lora)
    trial.run_until(6, 2, strategy={"type": "fsdp"})
    trial.run_until(12, 3, strategy=zero(stage))
    trial.finish(1, strategy={"type": "ddp"})
    assert [line["attempt"] for line in trial.metrics] == [1] * 6 + [2] * 6 + [3] * 8
    assert_parity(trial.curve, plain_curve(trial.spec()))
