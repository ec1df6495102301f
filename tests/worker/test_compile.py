"""`strategy.compile` with the CPU's real compiler: it changes no result, and compiles at most three times."""

import shutil
from itertools import product

import pytest
import torch

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.strategies.compiling import CompiledRun, probe
from tests.support.cases import ENGINE_MODULES
from tests.support.compiling import (
    assert_stayed_compiled,
    assert_went_on_uncompiled,
    compiled_steps,
    report_of,
    watched,
)
from tests.support.engines import build, micro_batches_on_device, on_ranks
from tests.support.models import EXPERTS, WHOLE_BLOCKS, chats, pairs, prompts, write_rows
from tests.support.ratings import ratings
from tests.support.reference import assert_parity, plain_curve

pytestmark = [pytest.mark.preload(*ENGINE_MODULES), pytest.mark.timeout(1800)]

LORA = {"rank": 4, "alpha": 6}
WINDOWS = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {},
    "mistral": {"sliding_window": 12},
    "gemma": {},
    "gemma2": {**WINDOWS, "attn_logit_softcapping": 1.0},
    "gemma3_text": WINDOWS,
}
LETTERS = {"name": "letters", "source": "def reward(completion): return sum(map(str.isalpha, completion))"}


@pytest.fixture(scope="module")
def trial_of(make_trial):
    """The ranks get unequal numbers of micro-batches, of many sizes, so some run dummy ones."""

    def make(model=None, rows=None, strategy=None, **spec):
        settings = {"data": {"shuffle": False}, "training": {"maxSteps": 4}} | spec
        strategy = {"type": "ddp", "compile": True, "microBatchTokens": 150, **(strategy or {})}
        return watched(make_trial(model, rows, strategy=strategy, **settings))

    return make


def assert_compiled_and_as_the_plain_loop(trial, ranks, **tolerances):
    assert_stayed_compiled(trial, trial.finish(ranks), ranks)
    assert_parity(trial.curve, plain_curve(trial.spec()), **tolerances)


def was_built_here(library):
    """One from the run folder is there before its source, which Inductor writes in any case."""
    return library.stat().st_mtime_ns > library.with_suffix(".cpp").stat().st_mtime_ns


def test_a_run_is_compiled_then_finds_its_cache_on_another_node_and_ends_uncompiled(trial_of, tiny_model, tmp_path):
    held_out = {"eval": [{"path": str(write_rows(tmp_path / "held-out.jsonl", chats(4, seed=1)))}]}
    settings = {"lora": LORA | {"dropout": 0.2}, "data": held_out, "evaluation": {"everySteps": 2}}
    model, steps = tiny_model("gemma3_text", **WINDOWS), {"maxSteps": 9}
    trial, uncompiled = (trial_of(model, training=steps, **settings) for _ in range(2))
    uncompiled.finish(strategy={"compile": False})

    assert_stayed_compiled(trial, watched(trial, cache=tmp_path / "first").run_until(3))
    assert (report_of(trial)["graphs"], report_of(trial)["cache_hits"]) == (2, 0)
    (archive,) = (trial.folder / "compiled").iterdir()
    written = archive.stat().st_mtime_ns

    shutil.rmtree(tmp_path / "first")
    assert_stayed_compiled(trial, watched(trial, cache=tmp_path / "second").run_until(6))
    assert (report_of(trial)["cache_hits"], report_of(trial)["cache_misses"]) == (2, 0)
    libraries = list((tmp_path / "second").rglob("*.main.so"))
    assert libraries
    assert not any(map(was_built_here, libraries))
    assert archive.stat().st_mtime_ns == written

    trial.finish(strategy={"compile": False})
    assert compiled_steps(trial) == [True] * 6 + [False] * 3
    assert_parity(trial.curve, uncompiled.curve)
    losses = [[line.get("evalLoss", 0) for line in each.metrics] for each in (trial, uncompiled)]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4)


def test_a_job_without_it_says_so_and_imports_none_of_it(make_trial):
    trial = watched(make_trial(training={"maxSteps": 2}))
    trial.finish()
    assert compiled_steps(trial) == [False, False]
    report = report_of(trial)
    ours = [name for name in report["modules"] if name.startswith("finetune_worker") and "compil" in name]
    assert ours == ["finetune_worker.trainer.compilation"]
    assert report["compilations"] == 0
    assert not (trial.folder / "compiled").exists()


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_stays_compiled(trial_of, tiny_model, family, lora):
    assert_compiled_and_as_the_plain_loop(trial_of(tiny_model(family, **FAMILIES[family]), lora=lora), 1)


@pytest.mark.matrix
@pytest.mark.parametrize(
    "strategy",
    [
        pytest.param({"type": "ddp"}, id="ddp"),
        pytest.param({"type": "fsdp"}, id="fsdp"),
        pytest.param({"type": "fsdp", "parallelism": {"context": 2}}, id="fsdp-context"),
        pytest.param({"type": "deepspeed", "deepspeed": {"stage": 2}}, id="zero-2"),
        pytest.param({"type": "megatron-fsdp"}, id="megatron-fsdp"),
        pytest.param({"type": "megatron", "parallelism": {"tensor": 2}}, id="megatron-tensor"),
        pytest.param(
            {"type": "megatron", "parallelism": {"pipeline": 2}, "activationCheckpointing": "full"},
            id="megatron-pipeline",
        ),
        pytest.param(
            {"type": "megatron", "parallelism": {"context": 2}, "activationCheckpointing": "selective"},
            id="megatron-context",
        ),
    ],
)
def test_each_engine_compiles(trial_of, strategy):
    assert_compiled_and_as_the_plain_loop(trial_of(strategy=strategy), 2)


@pytest.mark.matrix
def test_megatron_compiles_the_activation_of_its_experts(trial_of, tiny_model):
    model = tiny_model("qwen3_moe", **EXPERTS, tie_word_embeddings=False, mlp_only_layers=[0])
    assert_compiled_and_as_the_plain_loop(trial_of(model, strategy={"type": "megatron"}), 1)


@pytest.mark.matrix
@pytest.mark.parametrize(
    ("engine", "checkpointing", "lora"), [("ddp", "selective", None), ("fsdp", "full", LORA)], ids=["ddp", "fsdp"]
)
def test_bf16_with_activation_checkpointing(trial_of, engine, checkpointing, lora):
    strategy = {"type": engine, "precision": "bf16", "activationCheckpointing": checkpointing}
    assert_compiled_and_as_the_plain_loop(trial_of(strategy=strategy, lora=lora), 1, loss=0.01, norm=0.05)


def bytes_kept_by_a_layer(spec, group):
    """Counts what the second layer has allocated and not freed when its forward pass ends."""
    strategy = build(spec, group)
    if spec.strategy.compile:
        regions = strategy.regions_to_compile()
        assert probe(strategy, regions) is None
        CompiledRun(regions)
    layer, profiler = decoder_layers(strategy._adopted.model)[1], torch.profiler.profile(profile_memory=True)
    layer.register_forward_pre_hook(lambda *_: profiler.start())
    layer.register_forward_hook(lambda *_: profiler.stop())
    rows = [[TokenSequence.of([row] * 100, [True] * 100)] for row in range(8)]
    strategy.accumulate(micro_batches_on_device(strategy, rows), loss_function(rows))
    return sum(event.self_cpu_memory_usage for event in profiler.events())


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [None, {"rank": 1}], ids=["full", "lora"])
def test_a_compiled_layer_keeps_about_as_much_as_an_uncompiled_one(make_trial, tiny_model, lora):
    """The planner knows only the uncompiled one. On a CPU, attention's output is kept both whole and by sequence."""
    trial, kept = make_trial(tiny_model(intermediate_size=112), lora=lora), {}
    for mode, compiles in product(("none", "selective", "full"), (False, True)):
        strategy = {"activationCheckpointing": mode, "compile": compiles}
        (kept[mode, compiles],) = on_ranks(trial, 1, bytes_kept_by_a_layer, strategy=strategy)
    assert all(kept[mode, True] <= 1.1 * kept[mode, False] for mode, _ in kept), kept
    assert 0 < kept["full", True] < kept["selective", True] <= 2 / 3 * kept["none", False], kept


@pytest.mark.matrix
def test_dropout_in_a_layer_that_is_computed_again_draws_the_uncompiled_masks(trial_of, tiny_model):
    settings = {"strategy": {"activationCheckpointing": "full"}, "lora": LORA | {"dropout": 0.2}}
    trial, uncompiled = (trial_of(tiny_model(attention_dropout=0.2), **settings) for _ in range(2))
    assert_stayed_compiled(trial, trial.finish())
    uncompiled.finish(strategy={"compile": False})
    assert_parity(trial.curve, uncompiled.curve)


@pytest.mark.matrix
@pytest.mark.parametrize("method", ["dpo", "kto", "grpo", "distill"])
def test_each_method_trains_as_it_does_uncompiled(trial_of, tiny_model, tmp_path, method):
    """The answers to one prompt share it as a prefix. dpo and kto score with a reference, and the others sample."""
    sampling = {"generations": 3, "maxNewTokens": 8, "temperature": 0.8}
    rows, settings = {
        "dpo": (pairs(15), {}),
        "kto": (ratings(15), {}),
        "grpo": (prompts(6), {"grpo": sampling | {"beta": 0.5, "rewards": [LETTERS]}}),
        "distill": (prompts(6), {"distill": sampling | {"teacher": {"path": str(tiny_model("qwen2"))}}}),
    }[method]
    file, training = write_rows(tmp_path / "rows.jsonl", rows), {"maxSteps": 3, "batchSize": 3}
    trial, uncompiled = (trial_of(None, file, method=method, training=training, **settings) for _ in range(2))
    assert_stayed_compiled(trial, trial.finish())
    uncompiled.finish(strategy={"compile": False})
    for ours, theirs in zip(trial.curve, uncompiled.curve, strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


@pytest.mark.matrix
def test_the_language_model_is_compiled_in_a_job_with_pictures(make_media_trial):
    """Gemma 3's pictures have attention of their own."""
    trial, uncompiled = (watched(make_media_trial("gemma3", lora=LORA)) for _ in range(2))
    assert_stayed_compiled(trial, trial.finish(strategy={"compile": True}))
    uncompiled.finish()
    assert_parity(trial.curve, uncompiled.curve)


@pytest.mark.parametrize(
    ("family", "config", "spec", "reason"),
    [
        pytest.param("qwen3_moe", EXPERTS, {}, "layers with experts", id="experts"),
        *(
            pytest.param(*case, id=name, marks=pytest.mark.matrix)
            for name, case in {
                "padded": ("lfm2", {"layer_types": ["conv", "full_attention"]}, {}, "only packed sequences"),
                "nf4": ("llama", WHOLE_BLOCKS, {"model": {"quantization": "nf4"}, "lora": LORA}, "quantization nf4"),
                "zero-3": ("llama", {}, {"strategy": {"type": "deepspeed", "deepspeed": {"stage": 3}}}, "stage 1 or 2"),
            }.items()
        ),
    ],
)
def test_what_is_not_compiled_is_named(make_trial, tiny_model, family, config, spec, reason):
    trial = watched(make_trial(tiny_model(family, **config), training={"maxSteps": 2}, **spec))
    assert_went_on_uncompiled(trial, trial.finish(strategy={"compile": True}), reason)
    assert report_of(trial)["compilations"] == 0
