"""Splitting sequences over ranks changes a rank's memory, and nothing about the training."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from finetune_worker import seam
from finetune_worker.common.errors import InvalidStrategy
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from finetune_worker.trainer.loop import Loop, TrainState
from finetune_worker.trainer.update_barrier import UpdateBarrier
from tests.support.activation_bytes import activation_bytes
from tests.support.cases import ENGINE_MODULES, first_of_kind, in_matrix
from tests.support.engines import build, on_ranks, runs_on_ranks
from tests.support.models import EXPERTS, SPECIAL_PATHS, WHOLE_BLOCKS, pairs, prompts, write_rows
from tests.support.ratings import ratings
from tests.support.reference import assert_parity, assert_same_run, plain_curve

pytestmark = [pytest.mark.gpu, pytest.mark.preload(*ENGINE_MODULES)]

LORA, IN_ORDER, TRAINING = {"rank": 2, "alpha": 6}, {"shuffle": False}, {"maxSteps": 5}
LETTERS = {"name": "letters", "source": "def reward(completion): return sum(map(str.isalpha, completion))"}


def split(engine, context=2, degrees=None, **more):
    return {"type": engine, "microBatchTokens": 150, "parallelism": {"context": context, **(degrees or {})}, **more}


@pytest.mark.parametrize(
    ("strategy", "ranks", "lora"),
    [
        first_of_kind(split("fsdp"), 2, None, id="fsdp"),
        first_of_kind(split("megatron"), 2, LORA, id="megatron-lora"),
        in_matrix(split("fsdp", activationCheckpointing="full"), 4, LORA, id="fsdp-data-checkpointing"),
        in_matrix(split("fsdp", activationCheckpointing="selective"), 2, None, id="fsdp-selective"),
        in_matrix(split("fsdp", 3), 3, None, id="heads-that-the-degree-does-not-divide"),
        in_matrix(split("fsdp", 4), 4, LORA, id="more-ranks-than-key-value-heads"),
        in_matrix(split("auto"), 2, LORA, id="auto"),
        in_matrix(split("ddp"), 4, None, id="ddp-data"),
        in_matrix(split("deepspeed"), 2, None, id="zero-2"),
        in_matrix(split("deepspeed", deepspeed={"stage": 3}), 2, LORA, id="zero-3"),
        in_matrix(split("megatron-fsdp"), 2, None, id="megatron-fsdp"),
        in_matrix(split("megatron", activationCheckpointing="full"), 4, None, id="megatron-data-checkpointing"),
        in_matrix(split("megatron", degrees={"tensor": 2}), 4, None, id="megatron-tensor"),
        in_matrix(split("megatron", degrees={"pipeline": 2}), 4, None, id="megatron-pipeline"),
    ],
)
def test_it_trains_as_the_plain_loop(make_trial, strategy, ranks, lora):
    trial = make_trial(data=IN_ORDER, training=TRAINING, lora=lora, strategy=strategy)
    trial.finish(ranks)
    assert_parity(trial.curve, plain_curve(trial.spec()))
    assert "context-parallel ranks" in trial.log


WINDOW = ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1})
LATENT = {"num_key_value_heads": 4, "q_lora_rank": 8, "kv_lora_rank": 8, "first_k_dense_replace": 2}
LATENT |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 4}
MODELS = {
    "window": (WINDOW, split("fsdp")),
    "megatron-window": (WINDOW, split("megatron")),
    "soft-caps": (SPECIAL_PATHS["soft-caps"][:2], split("fsdp")),
    "sinks": (SPECIAL_PATHS["sinks"][:2], split("fsdp", 3)),
    "one-key-value-head": (("gemma3_text", {"num_key_value_heads": 1, "sliding_window": 12}), split("fsdp")),
    "nine-heads": (("llama", {"hidden_size": 36, "num_attention_heads": 9, "num_key_value_heads": 3}), split("ddp")),
    "latent-attention": (("deepseek_v3", LATENT), split("fsdp")),
    "experts": (("qwen3_moe", EXPERTS), split("fsdp")),
    "megatron-experts": (("qwen3_moe", EXPERTS), split("megatron", degrees={"expert": 2})),
}


@pytest.mark.matrix
@pytest.mark.parametrize(("model", "strategy"), MODELS.values(), ids=MODELS)
def test_other_kinds_of_layers(make_trial, tiny_model, model, strategy):
    trial = make_trial(tiny_model(model[0], **model[1]), data=IN_ORDER, training=TRAINING, strategy=strategy)
    trial.finish(strategy["parallelism"]["context"])
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.matrix
def test_a_rank_with_no_target_of_its_own_takes_part(make_trial, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a" * length, "completion": "b"} for length in range(1, 7)])
    whole, parted = (
        make_trial(None, rows, training={"batchSize": 1, "maxSteps": 6}, strategy=split("fsdp", degree))
        for degree in (1, 4)
    )
    whole.finish(1)
    parted.finish(4)
    assert_parity(parted.curve, whole.curve)


@pytest.mark.matrix
def test_qlora(make_trial, tiny_model):
    spec = {"model": {"quantization": "nf4"}, "lora": LORA, "training": TRAINING}
    whole, parted = (make_trial(tiny_model(**WHOLE_BLOCKS), strategy=split("fsdp", each), **spec) for each in (1, 2))
    whole.finish(1)
    parted.finish(2)
    assert_parity(parted.curve, whole.curve)


@pytest.mark.parametrize(
    ("method", "engine"),
    [
        (first_of_kind if (method, engine) == ("dpo", "fsdp") else in_matrix)(method, engine, id=f"{method}-{engine}")
        for method in ("sft", "dpo", "kto", "grpo", "distill")
        for engine in ("fsdp", "megatron")
    ],
)
def test_every_method_gives_the_metrics_of_one_rank(make_trial, tiny_model, chat_file, tmp_path, method, engine):
    sampling = {"generations": 3, "maxNewTokens": 8}
    rows, settings = {
        "sft": (None, {}),
        "dpo": (pairs(12), {}),
        "kto": (ratings(12), {}),
        "grpo": (prompts(8), {"grpo": {**sampling, "beta": 0.5, "rewards": [LETTERS]}}),
        "distill": (prompts(8), {"distill": {**sampling, "teacher": {"path": str(tiny_model(seed=5))}}}),
    }[method]
    file = write_rows(tmp_path / "rows.jsonl", rows) if rows else chat_file
    spec = {"method": method, "data": {"evalFraction": 0.25}, "training": {"maxSteps": 3}, **settings}
    whole, parted = (make_trial(None, file, strategy=split(engine, degree), **spec) for degree in (1, 2))
    whole.finish(1)
    parted.finish(2)
    for line, expected in zip(parted.metrics, whole.metrics, strict=True):
        numbers = {name for name, value in expected.items() if isinstance(value, int | float)}
        numbers -= {"seconds", "tokensPerSecond", "attempt", "worldSize"}
        assert {name: line[name] for name in numbers} == pytest.approx(
            {name: expected[name] for name in numbers}, rel=1e-3, abs=1e-5
        )
    assert "evalLoss" in numbers


def test_a_run_resumes_with_another_degree(make_trial):
    trial = make_trial(data=IN_ORDER, training={"maxSteps": 6})
    trial.run_until(2, 2, strategy=split("fsdp"))
    trial.run_until(4, 1, strategy=split("ddp", 1))
    trial.finish(3, strategy=split("megatron", 3))
    assert_parity(trial.curve, plain_curve(trial.spec()))


@pytest.mark.matrix
def test_with_the_same_degree_a_resumed_run_is_the_same_bit_for_bit(make_trial):
    trial, undisturbed = (make_trial(lora={**LORA, "dropout": 0.2}, strategy=split("fsdp")) for _ in range(2))
    undisturbed.finish(2)
    trial.run_until(3, 2)
    trial.finish(2)
    assert_same_run(trial, undisturbed)


@pytest.mark.parametrize(
    ("model", "strategy", "ranks", "message"),
    [
        first_of_kind(SPECIAL_PATHS["padded"][:2], split("fsdp"), 2, "convolutional layers. The only", id="recurrent"),
        in_matrix(("llama", {"num_attention_heads": 2}), split("fsdp", 4), 4, "use one of 1, 2.", id="heads"),
        in_matrix(
            ("llama", {"num_attention_heads": 2}),
            split("megatron", degrees={"tensor": 2}),
            4,
            "only 1 for each of 2 tensor-parallel ranks. With 4 ranks, use one of 1.",
            id="heads-of-a-tensor-rank",
        ),
    ],
)
def test_what_cannot_work_is_refused_with_the_degrees_that_can(make_trial, tiny_model, model, strategy, ranks, message):
    outcome = make_trial(tiny_model(model[0], **model[1]), strategy=strategy).attempt(ranks).outcome
    assert (outcome.kind, outcome.reason) == ("Invalid", "InvalidStrategy")
    assert message in outcome.message


def test_an_engine_that_knows_nothing_of_it_is_refused_by_name(make_trial):
    class Released(seam.Strategy):
        accumulate = measure = update = state = restored = None

    spec = make_trial(strategy=split("ddp")).spec(workers={"nodes": 2})
    with pytest.raises(InvalidStrategy, match="ddp has no context parallelism"):
        Released(seam.Setup(spec, SimpleNamespace(size=2, nodes=2, rank=0), None, 100))


@pytest.mark.matrix
@runs_on_ranks(2, strategy=split("ddp", precision="fp32"))
def test_a_method_that_makes_its_own_micro_batches_gets_the_same_gradient(spec, group):
    rows = [[TokenSequence.of(list(range(9)), [True] * 9)]]

    def first_step(deal):
        strategy, recorder = build(spec, group), Mock()
        method = Mock(objective=lambda *_: seam.Objective(rows, deal(strategy), loss_function(rows)))
        start = TrainState.of(None, strategy.setup.dtype)
        Loop(spec, group, strategy, method, Mock(total_steps=1), None, Mock(), recorder, start, UpdateBarrier(0)).run()
        figures = recorder.finished.call_args.args[2]
        return figures["loss"], figures["grad_norm"]

    own = first_step(lambda strategy: seam.micro_batches(rows, strategy.data_rank, strategy.data_size, 100))
    assert own == first_step(lambda strategy: strategy.micro_batches(rows))


@pytest.mark.matrix
def test_pictures_are_refused_by_name(make_media_trial):
    outcome = make_media_trial(strategy=split("fsdp")).attempt(2).outcome
    assert (outcome.reason, "takes pictures or sound" in outcome.message) == ("InvalidStrategy", True)


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("engine", ["fsdp", "megatron"])
def test_at_degree_2_a_rank_has_at_most_three_fifths_of_the_activations(make_trial, tiny_model, engine, lora):
    tokens = 16_384
    trial = make_trial(tiny_model(intermediate_size=112, max_position_embeddings=tokens), lora=lora)
    whole, parted = (
        max(each.peak for each in on_ranks(trial, degree, activation_bytes, tokens, strategy=split(engine, degree)))
        for degree in (1, 2)
    )
    print(f"{engine}: {parted / 2**20:.1f} MiB of {whole / 2**20:.1f}, which is {parted / whole:.3f}")
    assert 0.45 < parted / whole <= 0.6
