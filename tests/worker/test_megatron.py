"""The megatron engine trains as a plain transformers loop does, however the model is divided."""

import signal

import pytest
import torch
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from finetune_worker.data.rows import TokenSequence
from tests.support.cases import first_of_kind, in_matrix
from tests.support.engines import build, micro_batches_on_device, runs_on_ranks
from tests.support.models import EXPERTS, byte_tokenizer, write_rows
from tests.support.reference import assert_parity, assert_same_run, plain_curve
from tests.support.trial import send
from tests.worker.test_evaluation import HELD_OUT, plain_figures

pytestmark = [pytest.mark.gpu, pytest.mark.preload("finetune_worker.strategies.megatron")]

IN_ORDER = {"shuffle": False}
TRAINING = {"maxSteps": 20, "warmupSteps": 3, "weightDecay": 0.1}
LORA = {"rank": 2, "alpha": 6}
UNTIED = {"tie_word_embeddings": False}

# Each model is a family and its settings.
LLAMA = ("llama", {})
QWEN2 = ("qwen2", {})
QWEN3 = ("qwen3", UNTIED)
MOE = ("qwen3_moe", {**EXPERTS, **UNTIED})
MIXED_MOE = ("qwen3_moe", {**EXPERTS, "num_hidden_layers": 3, "mlp_only_layers": [1], "norm_topk_prob": False})
FOUR_LAYERS = ("llama", {"num_hidden_layers": 4})


def with_rope(rope_type, **parameters):
    return "llama", {"rope_parameters": {"rope_type": rope_type, "rope_theta": 500.0, **parameters}}


LLAMA3 = with_rope("llama3", factor=4.0, low_freq_factor=2.0, high_freq_factor=8.0, original_max_position_embeddings=96)


def megatron(tensor=1, pipeline=1, expert=1, **more):
    parallelism = {"tensor": tensor, "pipeline": pipeline, "expert": expert}
    # With so few tokens in a micro-batch, a step takes several of them, and a different number on each rank.
    return {"type": "megatron", "parallelism": parallelism, "microBatchTokens": 150, **more}


def other_engine(name):
    return {**megatron(), "type": name}


def assert_trains_as_the_plain_loop(trial, ranks, strategy, **tolerances):
    trial.finish(ranks, strategy=strategy)
    assert_parity(trial.curve, plain_curve(trial.spec()), **tolerances)


@pytest.fixture
def trial_of(make_trial, tiny_model):
    def make(model, lora=None, **training):
        family, config = model
        return make_trial(tiny_model(family, **config), data=IN_ORDER, training=TRAINING | training, lora=lora)

    return make


@pytest.mark.parametrize(
    ("model", "ranks", "strategy"),
    [
        in_matrix(LLAMA, 1, megatron(), id="one-rank"),
        first_of_kind(LLAMA3, 3, megatron(), id="llama3-data"),
        in_matrix(QWEN2, 2, megatron(tensor=2), id="qwen2-tensor"),
        first_of_kind(FOUR_LAYERS, 3, megatron(pipeline=3), id="tied-uneven-pipeline"),
        first_of_kind(MOE, 2, megatron(expert=2), id="expert"),
        first_of_kind(QWEN3, 4, megatron(tensor=2, pipeline=2), id="qwen3-tensor-pipeline"),
        in_matrix(LLAMA, 4, megatron(pipeline=2), id="tied-pipeline-data"),
        in_matrix(QWEN3, 4, megatron(tensor=2), id="tensor-data"),
        in_matrix(QWEN3, 4, megatron(tensor=4), id="more-tensor-ranks-than-key-value-heads"),
        in_matrix(MOE, 2, megatron(tensor=2), id="undivided-experts-tensor"),
        in_matrix(MOE, 4, megatron(expert=2), id="expert-data"),
        in_matrix(MOE, 4, megatron(tensor=2, expert=4), id="tensor-expert-data"),
        in_matrix(MIXED_MOE, 8, megatron(tensor=2, pipeline=2, expert=2), id="everything-and-a-dense-layer"),
    ],
)
def test_full_fine_tuning(trial_of, model, ranks, strategy):
    assert_trains_as_the_plain_loop(trial_of(model), ranks, strategy)


@pytest.mark.parametrize(
    ("model", "targets", "ranks", "strategy"),
    [
        first_of_kind(QWEN2, ["all-linear"], 4, megatron(tensor=2), id="tensor-data"),
        in_matrix(MOE, ["all-linear"], 2, megatron(expert=2), id="expert"),
        in_matrix(LLAMA, ["all-linear"], 2, megatron(pipeline=2), id="tied-pipeline"),
        in_matrix(QWEN3, ["q_proj", "v_proj", "up_proj"], 2, megatron(tensor=2), id="some-of-a-fused-layer"),
        in_matrix(LLAMA, ["k_proj"], 4, megatron(tensor=4), id="a-rank-with-no-adapted-row"),
        in_matrix(MOE, ["down_proj"], 4, megatron(tensor=2, expert=2), id="one-projection-of-the-experts"),
        in_matrix(MIXED_MOE, ["all-linear"], 4, megatron(tensor=2, pipeline=2, expert=2), id="everything"),
    ],
)
def test_lora(trial_of, model, targets, ranks, strategy):
    assert_trains_as_the_plain_loop(trial_of(model, LORA | {"targets": targets}), ranks, strategy)


@pytest.mark.matrix
def test_peft_loads_an_adapter_on_divided_experts_as_megatron_ran_it(make_trial, tiny_model, tmp_path):
    data = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", HELD_OUT))}]}
    training = {"maxSteps": 3, "learningRate": 0.03}
    trial = make_trial(tiny_model(MOE[0], **MOE[1]), data=data, training=training, lora=LORA)
    evaluation = trial.finish(2, strategy=megatron(tensor=2, expert=2)).report.evaluation
    exported = load_file(trial.folder / "model" / "adapter_model.safetensors")
    of_experts = [tensor for name, tensor in exported.items() if "experts" in name and "lora_B" in name]
    assert [bool(tensor.abs().max() > 0.01) for tensor in of_experts] == [True] * 4
    assert [evaluation.loss, evaluation.accuracy] == plain_figures(trial.folder / "model", AutoPeftModelForCausalLM)


@pytest.mark.parametrize("offload", ["none", in_matrix("optimizer", id="offload")])
def test_a_pipeline_stage_with_nothing_to_train(trial_of, offload):
    trial = trial_of(LLAMA, LORA | {"targets": ["layers.1.mlp.up_proj"]}, maxSteps=5)
    trial.finish(2, strategy=megatron(pipeline=2, offload=offload))
    whole = trial_of(LLAMA, LORA | {"targets": ["layers.1.mlp.up_proj"]}, maxSteps=5)
    whole.finish(1, strategy=other_engine("ddp"))
    assert_parity(trial.curve, whole.curve)


@pytest.mark.parametrize(
    "model",
    [
        in_matrix(("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"}), id="biases-gelu"),
        in_matrix(("qwen3", {"attention_bias": True}), id="attention-bias"),
        in_matrix(with_rope("yarn", factor=4.0, original_max_position_embeddings=64), id="yarn"),
        in_matrix(with_rope("linear", factor=2.0), id="linear-rope"),
        in_matrix(("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}), id="window"),
        in_matrix(("llama", {"sliding_window": 12}), id="a-window-that-the-family-ignores"),
    ],
)
def test_model_settings(trial_of, model):
    assert_trains_as_the_plain_loop(trial_of(model), 2, megatron(tensor=2))


@pytest.mark.matrix
@runs_on_ranks(model=("mistral", {"sliding_window": 4}), strategy={"type": "megatron"})
def test_a_new_family_gets_the_window_of_its_configuration(spec, group):
    from finetune_worker.strategies.megatron import families

    # This comes first, since transformers does not load a model faithfully once the engine has patched torch.
    ids = torch.arange(20)
    logits = AutoModelForCausalLM.from_pretrained(spec.model.path)(ids[None]).logits[0, :-1]
    expected = -torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none")
    families.architecture_of = lambda _: families.Architecture()
    strategy = build(spec, group)
    batches = micro_batches_on_device(strategy, [[TokenSequence.of(ids.tolist(), [True] * len(ids))]])
    actual = strategy.measure(batches, lambda log_probs, *_: log_probs)
    torch.testing.assert_close(actual.float().cpu(), expected, atol=1e-4, rtol=0)


@pytest.mark.matrix
def test_a_vocabulary_so_large_that_logits_come_in_chunks(trial_of):
    trial = trial_of(("llama", {"vocab_size": 2**19 + 1}), maxSteps=1, batchSize=6)
    assert_trains_as_the_plain_loop(trial, 2, megatron(tensor=2, microBatchTokens=9999))
    assert trial.metrics[0]["supervisedTokens"] * 2**18 > 2**25


def test_the_padding_token_is_embedded_as_in_transformers(make_trial, tiny_model, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(tiny_model(), pad_token_id=byte_tokenizer().eos_token_id)
    model.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert_trains_as_the_plain_loop(make_trial(tmp_path, data=IN_ORDER), 2, megatron(tensor=2))


@pytest.mark.matrix
def test_adam_settings_and_no_clipping_with_more_ranks_than_rows(trial_of):
    adam = {"beta1": 0.8, "beta2": 0.95, "epsilon": 1e-5}
    trial = trial_of(MOE, adam=adam, maxGradNorm=0, batchSize=1)
    assert_trains_as_the_plain_loop(trial, 2, megatron(expert=2))


@pytest.mark.parametrize(
    ("model", "lora", "strategy"),
    [
        in_matrix(MOE, LORA, megatron(tensor=2, expert=2, activationCheckpointing="full"), id="checkpointing-lora"),
        in_matrix(LLAMA, None, megatron(pipeline=2, activationCheckpointing="full"), id="checkpointing"),
        first_of_kind(LLAMA, None, megatron(offload="optimizer"), id="offload"),
        in_matrix(MOE, LORA, megatron(expert=2, offload="optimizer"), id="offload-lora"),
    ],
)
def test_memory_settings(trial_of, model, lora, strategy):
    assert_trains_as_the_plain_loop(trial_of(model, lora), 2, strategy)


@pytest.mark.parametrize(
    ("model", "lora", "strategy"),
    [
        in_matrix(LLAMA, None, megatron(tensor=2, precision="bf16"), id="bf16"),
        first_of_kind(LLAMA, LORA, megatron(pipeline=2, precision="fp16"), id="fp16-lora"),
        in_matrix(MOE, LORA, megatron(expert=2, precision="bf16"), id="bf16-experts-lora"),
        in_matrix(MOE, None, megatron(tensor=2, precision="fp16", offload="optimizer"), id="fp16-experts-offload"),
    ],
)
def test_half_precision_stays_within_a_percent(trial_of, model, lora, strategy):
    trial = trial_of(model, lora)
    assert_trains_as_the_plain_loop(trial, 2, strategy, loss=0.01, norm=0.05)
    assert trial.curve[0][0] != pytest.approx(plain_curve(trial.spec())[0][0], rel=1e-7)


@pytest.mark.parametrize("offload", ["none", in_matrix("optimizer", id="offload")])
def test_master_weights_are_not_rounded_to_the_compute_precision(trial_of, tiny_model, offload):
    # The only step of a warm-up has a learning rate of zero.
    trial = trial_of(LLAMA, maxSteps=1)
    trial.finish(2, strategy=megatron(precision="bf16", offload=offload))
    exported, base = (load_file(folder / "model.safetensors") for folder in (trial.folder / "model", tiny_model()))
    torch.testing.assert_close(exported, base, rtol=0, atol=0)


def test_an_fp16_overflow_skips_the_update_on_every_pipeline_stage(make_trial, tiny_model, tmp_path):
    # With two supervised tokens in a step, their gradients are too large for the first loss scales.
    chat = {"messages": [{"role": "user", "content": "pod"}, {"role": "assistant", "content": "a"}]}
    training = {"maxSteps": 12, "batchSize": 1, "schedule": "constant", "weightDecay": 0.1}
    trial = make_trial(tiny_model(), write_rows(tmp_path / "row.jsonl", [chat]), data=IN_ORDER, training=training)
    trial.finish(2, strategy=megatron(pipeline=2, precision="fp16"))

    skipped = [loss for loss, norm in trial.curve if norm is None]
    applied = trial.curve[len(skipped) :]
    assert 0 < len(skipped) < 10
    assert set(skipped) == {applied[0][0]}
    assert_parity(applied, plain_curve(trial.spec())[: len(applied)], loss=0.01, norm=0.05)


DROPOUT = LORA | {"dropout": 0.3}


@pytest.mark.parametrize(
    ("model", "lora", "ranks", "strategy"),
    [
        first_of_kind(LLAMA, DROPOUT, 2, megatron(tensor=2), id="lora-dropout"),
        in_matrix(LLAMA, None, 3, megatron(precision="bf16", offload="optimizer"), id="bf16-offload"),
        in_matrix(MOE, None, 4, megatron(pipeline=2, expert=2, precision="bf16"), id="bf16-experts-pipeline"),
    ],
)
def test_an_interrupted_run_equals_an_undisturbed_one(trial_of, model, lora, ranks, strategy):
    undisturbed, interrupted = trial_of(model, lora), trial_of(model, lora)
    undisturbed.finish(ranks, strategy=strategy)
    ended = interrupted.attempt(ranks, 3, send(signal.SIGTERM, rank=ranks - 1), strategy=strategy)
    assert ended.outcome.kind == "Stopped"
    interrupted.finish(ranks, strategy=strategy)
    assert "Resuming from step" in interrupted.log
    assert_same_run(interrupted, undisturbed)


@pytest.mark.parametrize(
    ("model", "lora", "without"),
    [
        first_of_kind(LLAMA, DROPOUT, LORA, id="lora"),
        in_matrix(("llama", {"attention_dropout": 0.3}), None, None, id="attention"),
    ],
)
def test_dropout_acts_and_is_the_same_under_activation_checkpointing(trial_of, model, lora, without):
    kept, recomputed = trial_of(model, lora, maxSteps=6), trial_of(model, lora, maxSteps=6)
    kept.finish(2, strategy=megatron(tensor=2))
    recomputed.finish(2, strategy=megatron(tensor=2, activationCheckpointing="full"))
    assert_parity(recomputed.curve, kept.curve)
    _, norm_without_dropout = plain_curve(trial_of(LLAMA, without, maxSteps=6).spec())[0]
    assert kept.curve[0][1] != pytest.approx(norm_without_dropout, rel=1e-3)


@pytest.mark.parametrize(
    ("model", "lora", "ranks", "strategy"),
    [
        in_matrix(MOE, LORA, 2, megatron(tensor=2, expert=2), id="experts-lora"),
        in_matrix(MOE, None, 4, megatron(expert=2, offload="optimizer"), id="experts"),
        in_matrix(QWEN2, None, 4, megatron(tensor=2, pipeline=2), id="tied"),
        in_matrix(QWEN2, LORA, 4, megatron(tensor=2), id="lora"),
    ],
)
def test_resumes_from_fsdp_and_into_ddp(trial_of, model, lora, ranks, strategy):
    trial = trial_of(model, lora)
    trial.run_until(6, 3, strategy=other_engine("fsdp"))
    trial.run_until(13, ranks, strategy=strategy)
    assert_trains_as_the_plain_loop(trial, 1, other_engine("ddp"))
    assert "Resuming from step 6." in trial.log
    assert "Resuming from step 13." in trial.log


@pytest.mark.parametrize(
    ("model", "ranks", "strategy", "message"),
    [
        first_of_kind(
            ("mistral", {}), 1, megatron(), "mistral models, only llama, qwen2, qwen3, qwen3_moe", id="family"
        ),
        first_of_kind(LLAMA, 3, megatron(tensor=3), "4 attention heads. Use one of 1, 2, 4.", id="heads"),
        in_matrix(
            ("qwen3", {"num_attention_heads": 6, "num_key_value_heads": 3}),
            2,
            megatron(tensor=2),
            "3 key-value heads. Use one of 1, 3, 6.",
            id="key-value-heads",
        ),
        in_matrix(("llama", {"intermediate_size": 47}), 2, megatron(tensor=2), "intermediate_size of 47", id="width"),
        in_matrix(LLAMA, 3, megatron(pipeline=3), "only 2 layers", id="stages"),
        in_matrix(LLAMA, 2, megatron(expert=2), "has no experts", id="dense"),
        in_matrix(MOE, 3, megatron(expert=3), "does not divide the model's 4 experts", id="experts"),
        in_matrix(with_rope("dynamic", factor=2.0), 1, megatron(), "the rope_type dynamic", id="rope"),
        in_matrix(("llama", {"hidden_act": "prelu"}), 1, megatron(), "the hidden_act prelu", id="activation"),
    ],
)
def test_refuses_by_name_what_it_cannot_run(trial_of, model, ranks, strategy, message):
    outcome = trial_of(model).attempt(ranks, strategy=strategy).outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "InvalidStrategy")
    assert message in outcome.message


def test_refuses_fewer_ranks_than_the_spec_promised(trial_of):
    outcome = trial_of(LLAMA).attempt(2, assignment={"nodes": 1}, strategy=megatron(tensor=2)).outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "InvalidStrategy")
    assert (
        "multiple of tensor * context * pipeline (2) and of expert * pipeline (1), but there are 1" in outcome.message
    )
