"""What the planner counts for generating, wherever that runs, and how it plans for an agent's episodes."""

import re
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from finetune_api import how
from finetune_api.spec import Spec
from finetune_worker.methods.base import Needs
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.planner.activations import Activations
from finetune_worker.planner.estimate import Topology, estimate
from finetune_worker.planner.forecast import forecast
from finetune_worker.planner.hardware import Hardware
from finetune_worker.planner.plan import plan
from finetune_worker.planner.sizes import UNLIMITED, JobSizes, ParameterCounts
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from tests.worker.test_auto import GIB, LLAMA, WITH_LORA, chosen
from tests.worker.test_estimate import DATA

WEIGHTS, ADAPTER, CACHED_VALUES = 8_030_000_000, 42_000_000, 65_536
SAMPLING = Needs(samples=8, new_tokens=256)
WITH_REFERENCE = replace(SAMPLING, keeps_initial_model=True)
# Each of 8 ranks decodes 32 of a step's 256 sequences, of 2,000 tokens.
DECODING = 32 * (2000 * CACHED_VALUES * 2 + 4 * 128_256 * 4)


def grpo(sizes, needs=SAMPLING, **more):
    return replace(sizes, needs=needs, kv_cache_per_token=CACHED_VALUES, **more)


def agent(sizes, context, **more):
    return grpo(sizes, longest_sequence=context, mean_row=0, episodes_at_once=64, **more)


def estimated(sizes, device="cuda", **settings):
    fixed = {"type": "fsdp", "precision": "bf16", "microBatchTokens": 4096, "activationCheckpointing": "full"}
    return estimate(sizes, how.Strategy.model_validate(fixed | settings), Topology(1, 8), device)


def test_with_replicas_a_gpu_holds_no_more_than_for_sft_and_the_host_what_is_published():
    found = estimated(grpo(LLAMA, has_replicas=True, max_staleness=2, answers=99, longest_answer=9))
    assert found == replace(estimated(LLAMA), offloaded=2 * WEIGHTS // 8)


def test_a_reference_that_a_method_swaps_in_takes_two_fp32_copies_of_a_ranks_shards():
    assert estimated(replace(LLAMA, swaps_reference=True)).offloaded == WEIGHTS


@pytest.mark.parametrize(("device", "on_device", "on_host"), [("cuda", 0, WEIGHTS), ("cpu", WEIGHTS, 0)])
def test_with_replicas_the_reference_takes_two_fp32_copies_of_a_ranks_shards_on_the_host(device, on_device, on_host):
    with_it, without = (
        estimated(grpo(LLAMA, needs, has_replicas=True), device) for needs in (WITH_REFERENCE, SAMPLING)
    )
    assert (with_it.training - without.training, with_it.offloaded - without.offloaded) == (on_device, on_host)


@pytest.mark.parametrize(
    ("settings", "moved"),
    [
        ({"type": "fsdp"}, 12 * ADAPTER // 8),
        ({"type": "ddp"}, 12 * ADAPTER),
        ({"type": "ddp", "precision": "fp32"}, 8 * ADAPTER),
        ({"type": "deepspeed", "offload": "optimizer"}, 0),
        ({"type": "fsdp", "offload": "all"}, 0),
    ],
)
def test_the_host_holds_what_moves_aside_for_the_sampler(settings, moved):
    sampling, training = estimated(grpo(WITH_LORA), **settings), estimated(WITH_LORA, **settings)
    assert sampling.host_memory - training.host_memory == moved


def test_the_cache_takes_the_place_of_the_optimizers_state_and_the_gradients():
    assert estimated(grpo(WITH_LORA)).micro_batch == DECODING - 16 * ADAPTER // 8
    assert estimated(grpo(WITH_LORA, offloads_for_sampler=False)).micro_batch == DECODING


def test_with_staleness_the_cache_and_each_version_stay_during_training():
    stale, taking_turns = estimated(grpo(WITH_LORA, max_staleness=3)), estimated(grpo(WITH_LORA))
    assert stale.state - taking_turns.state == DECODING + 4 * 2 * ADAPTER
    assert (stale.micro_batch, stale.offloaded_for_sampler) == (estimated(WITH_LORA).micro_batch, 0)


@pytest.mark.parametrize(
    ("host_gib", "offloads", "said"), [(64, True, "waits in host"), (16, False, "stays on the GPU")]
)
def test_the_state_stays_on_the_gpu_if_the_host_has_no_room_for_it(host_gib, offloads, said):
    hardware = Hardware("cuda", 80 * GIB, "the GPU", host_memory=host_gib * GIB)
    found = plan(how.Strategy(), grpo(LLAMA), Topology(1, 8), hardware)
    assert (found.offloads_for_sampler, found.fits) == (offloads, True)
    assert said in found.reason


def test_a_lora_on_experts_that_no_gpu_holds_whole_fits_with_replicas_and_is_told_so_without():
    mixture = replace(WITH_LORA, parameters=ParameterCounts(ADAPTER, 235 * 10**9), experts=227 * 10**9)
    mixture = grpo(mixture, WITH_REFERENCE)
    megatron = {"type": "megatron", "parallelism": {"expert": 32}, "ranks": 32}
    without, with_them = (chosen(replace(mixture, has_replicas=has), 80, **megatron) for has in (False, True))
    assert (without.fits, "rollouts.replicas" in without.reason) == (False, True)
    assert (with_them.fits, with_them.settings.activation_checkpointing) == (True, "none")


@settings(max_examples=25)
@given(st.sampled_from([2, 300, 8192, 131_072, UNLIMITED]), st.integers(40, 200), st.sampled_from(["cpu", "cuda"]))
def test_an_agent_gets_its_whole_context_or_a_warning_whose_cure_works(context, gib, device):
    found = chosen(agent(WITH_LORA, context), gib, device, ranks=1)
    assert found.fits
    assert found.settings.precision == chosen(agent(WITH_LORA, 256), gib, device, ranks=1).settings.precision
    if not found.warning:
        assert f"episodes of up to {context:,} tokens" in found.reason
        return
    advised = int(re.search(r"data.maxLength to (\d+)", found.warning)[1])
    cured, longer = (chosen(agent(WITH_LORA, advised + more), gib, device, ranks=1) for more in (0, 256))
    assert (cured.warning, cured.settings) == (None, found.settings)
    assert longer.warning


def test_eager_attention_is_counted_at_the_length_that_is_planned_for():
    traced = Activations(all_layers=1000, largest_layer=100, layers=10, per_score=6)
    assert traced.at_length(100) == traced
    assert traced.at_length(258) == replace(traced, all_layers=1120, largest_layer=112)


@pytest.mark.parametrize(("max_length", "longest", "warns"), [(None, 2**22, True), (4096, 4096, False)])
def test_engines_are_built_for_an_agents_whole_context_whatever_fits(tiny_model, max_length, longest, warns):
    folder = tiny_model(max_position_embeddings=2**22)
    data = {"train": [{"path": "rows.jsonl"}]} | ({"maxLength": max_length} if max_length else {})
    job = {"model": {"path": str(folder)}, "data": data, "method": "grpo", "grpo": {"agent": {"external": True}}}
    spec, files = Spec.model_validate(job), ModelFiles(folder, "the test")
    no_tokens = DATA.model_copy(update={"longest_sequence": 0, "tokens": 0, "supervised_tokens": 0})
    assert JobSizes.of(ModelSpec(spec, files).outline, spec, no_tokens, SAMPLING).longest_sequence == longest
    warnings = forecast(spec, files, no_tokens, memory=2 * GIB).warnings
    assert ["An episode may grow to 4,194,304 tokens" in warning for warning in warnings] == [True] * warns


def test_the_forecast_refuses_what_vllm_could_not_load(tiny_model):
    folder = tiny_model()
    job = {"model": {"path": str(folder)}, "data": {"train": [{"path": "rows.jsonl"}]}, "method": "grpo"}
    job |= {"grpo": {"agent": {"external": True}}, "lora": {"alsoTrain": ["norm"]}}
    spec = Spec.model_validate(job | {"rollouts": {"engine": "vllm", "replicas": 1}})
    with pytest.raises(InvalidRollouts, match=r"lora\.alsoTrain"):
        forecast(spec, ModelFiles(folder, "the test"), DATA, memory=None)
