"""What `auto` chooses, and how it steps down."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_api import how
from finetune_worker.agent.oom_kills import OomKills
from finetune_worker.planner.estimate import Topology
from finetune_worker.planner.hardware import Hardware, container_limits
from finetune_worker.planner.plan import plan
from finetune_worker.planner.sizes import JobSizes, ParameterCounts

GIB = 2**30
# Llama 3 with 8 billion parameters, all of them training.
LLAMA = JobSizes(
    parameters=ParameterCounts(8_030_000_000, 0),
    largest_layer=ParameterCounts(218_000_000, 0),
    outside_layers=ParameterCounts(1_050_000_000, 0),
    layers=32,
    experts=0,
    merges_experts=False,
    hidden=4096,
    vocabulary=128_256,
    activations_per_token=2_621_440,
    products_per_token=1_376_256,
    attention_heads=32,
    can_checkpoint=True,
    batch_rows=256,
    mean_row=800,
    longest_sequence=2000,
    supervised_share=0.5,
)
WITH_LORA = replace(
    LLAMA,
    parameters=ParameterCounts(42_000_000, 8_030_000_000),
    largest_layer=ParameterCounts(1_300_000, 218_000_000),
    outside_layers=ParameterCounts(0, 1_050_000_000),
)


def chosen(sizes, gib, device="cuda", ranks=8, step_downs=0, has_bf16=True, **given):
    hardware = Hardware(device, int(gib * GIB), "the test", has_bf16)
    return plan(how.Strategy.model_validate(given), sizes, Topology(1, ranks), hardware, step_downs)


@pytest.mark.parametrize(
    ("sizes", "gib", "expected"),
    [
        (WITH_LORA, 140, ("ddp", "none", 16384)),
        (WITH_LORA, 80, ("ddp", "none", 8192)),
        (WITH_LORA, 28, ("fsdp", "none", 2048)),
        (WITH_LORA, 17, ("fsdp", "selective", 2048)),
        (WITH_LORA, 13, ("fsdp", "full", 4096)),
        (LLAMA, 80, ("fsdp", "none", 4096)),
    ],
)
def test_the_fastest_settings_that_fit_are_chosen(sizes, gib, expected):
    found = chosen(sizes, gib)
    assert (found.settings.type, found.settings.activation_checkpointing, found.settings.micro_batch_tokens) == expected
    assert found.fits
    assert f"of the {gib}.0 GiB that the test gives it" in found.reason


@pytest.mark.parametrize(
    ("ranks", "expected"),
    [(Topology(1, 8), ("fsdp", "none")), (Topology(2, 4), ("ddp", "full")), (Topology(1, 1), ("ddp", "full"))],
)
def test_sharding_is_preferred_to_checkpointing_only_within_one_node_of_gpus(ranks, expected):
    settings = plan(how.Strategy(), WITH_LORA, ranks, Hardware("cuda", 28 * GIB, "the test")).settings
    assert (settings.type, settings.activation_checkpointing) == expected


LONG = replace(WITH_LORA, longest_sequence=262_144, mean_row=200_000, batch_rows=8)


@pytest.mark.parametrize(
    ("sizes", "gib", "given", "degree", "fits"),
    [
        (LONG, 140, {}, 1, True),
        (LONG, 96, {}, 2, True),
        (LONG, 40, {}, 8, True),
        (LONG, 80, {"type": "fsdp"}, 1, False),
        (LONG, 80, {"parallelism": {"context": 4}}, 4, True),
        (replace(LONG, splitting_obstacle="it is recurrent"), 80, {}, 1, False),
        (replace(LONG, attention_heads=3), 40, {}, 2, False),
        (WITH_LORA, 4, {}, 1, False),
    ],
)
def test_auto_splits_sequences_only_if_one_does_not_fit(sizes, gib, given, degree, fits):
    found = chosen(sizes, gib, **given)
    assert (found.settings.parallelism.context, found.fits) == (degree, fits)


def test_splitting_sequences_is_the_last_step_down():
    first, second = (chosen(LONG, 140, step_downs=times) for times in (1, 5))
    assert first.settings.activation_checkpointing == "full"
    assert (second.settings.parallelism.context, second.settings.activation_checkpointing) == (8, "full")


def test_precision_follows_the_device_and_on_a_cpu_the_memory():
    cases = [chosen(WITH_LORA, 80), chosen(WITH_LORA, 80, has_bf16=False)]
    cases += [chosen(WITH_LORA, gib, "cpu", ranks=1) for gib in (80, 24)]
    assert [case.settings.precision for case in cases] == ["bf16", "fp16", "fp32", "bf16"]


def test_a_job_that_fits_nowhere_gets_the_leanest_settings_and_is_told():
    found = chosen(LLAMA, 8, ranks=1)
    assert (found.fits, found.can_step_down, found.settings.activation_checkpointing) == (False, False, "full")


def test_whole_gradients_and_layers_are_counted_and_are_given_up_in_a_step_down():
    fixed = {"microBatchTokens": 1024, "activationCheckpointing": "full"}
    first, second = (chosen(LLAMA, 130, step_downs=times, **fixed) for times in (0, 1))
    assert (first.settings.type, first.keeps_whole_gradients, first.can_step_down) == ("fsdp", True, True)
    assert (second.settings, second.keeps_whole_gradients, second.can_step_down) == (first.settings, False, False)
    layers = 2 * (LLAMA.parameters.trainable - LLAMA.outside_layers.trainable)
    assert (first.keeps_whole_weights, second.keeps_whole_weights) == (True, False)
    assert first.estimate.total - second.estimate.total == 4 * LLAMA.parameters.trainable + layers


@pytest.mark.parametrize(
    ("sizes", "device", "gib", "more", "keeps"),
    [
        (WITH_LORA, "cuda", 80, {}, True),
        (LLAMA, "cuda", 80, {}, True),
        (WITH_LORA, "cuda", 20, {}, False),
        (WITH_LORA, "cuda", None, {}, False),
        (WITH_LORA, "cuda", 80, {"offload": "all"}, False),
        (WITH_LORA, "cpu", 200, {}, False),
        (WITH_LORA, "cpu", 600, {}, True),
    ],
)
def test_a_job_that_names_fsdp_keeps_its_layers_only_with_room_to_spare(sizes, device, gib, more, keeps):
    given = how.Strategy.model_validate({"type": "fsdp", "microBatchTokens": 1024, **more})
    found = plan(given, sizes, Topology(1, 8), Hardware(device, gib and gib * GIB, "the test"))
    assert (found.fits, found.keeps_whole_weights, "layers gathered" in found.reason) == (True, keeps, keeps)


@pytest.mark.parametrize(("host_gib", "offload", "fits"), [(8, "none", False), (16, "none", True), (16, "all", False)])
def test_beside_a_gpu_the_host_must_hold_the_saves_and_what_is_offloaded(host_gib, offload, fits):
    hardware = Hardware("cuda", 80 * GIB, "the GPU", host_memory=host_gib * GIB)
    found = plan(how.Strategy(type="fsdp", offload=offload), LLAMA, Topology(1, 8), hardware)
    assert (found.fits, "of host memory" in found.reason) == (fits, not fits)


set_by_the_user = st.fixed_dictionaries(
    {},
    optional={
        "type": st.sampled_from(["ddp", "fsdp", "deepspeed", "megatron", "megatron-fsdp"]),
        "precision": st.sampled_from(["fp32", "bf16", "fp16"]),
        "microBatchTokens": st.integers(1, 10**5),
        "activationCheckpointing": st.sampled_from(["none", "selective", "full"]),
    },
)


@given(st.sampled_from([LLAMA, WITH_LORA]), st.integers(4, 400), st.sampled_from(["cpu", "cuda"]), set_by_the_user)
def test_each_step_down_takes_less_and_none_overrides_the_user_or_changes_the_precision(sizes, gib, device, given):
    plans = [chosen(sizes, gib, device, **given)]
    while plans[-1].can_step_down:
        assert len(plans) < 16
        plans.append(chosen(sizes, gib, device, step_downs=len(plans), **given))
    totals = [each.estimate.total for each in plans]

    assert totals == sorted(set(totals), reverse=True)
    assert all(each.settings.to_dict().items() >= given.items() for each in plans)
    assert "auto" not in plans[-1].settings.to_dict().values()
    assert len({each.settings.precision for each in plans}) == 1


@pytest.mark.parametrize(
    ("groups", "files", "limits"),
    [
        ("0::/\n", {"memory.max": "4096\n"}, [4096]),
        ("0::/\n", {"memory.max": "max\n"}, []),
        ("0::/pod/worker\n", {"pod/worker/memory.max": "max\n", "pod/memory.max": "512\n"}, [512]),
        ("5:cpu,cpuacct:/a\n4:memory:/not/mounted\n", {"memory/memory.limit_in_bytes": "64\n"}, [64]),
    ],
)
def test_a_containers_limit_is_found_under_either_version_of_control_groups(tmp_path, groups, files, limits):
    for name, text in {"proc/self/cgroup": groups, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(container_limits(tmp_path)) == limits


def test_only_a_recent_kill_by_the_kernel_is_taken_for_the_cause_of_a_death(tmp_path):
    (counters := tmp_path / "vmstat").write_text("pgfault 1\noom_kill 3\n")
    kills = OomKills(counters)
    counters.write_text("pgfault 2\noom_kill 3\n")
    assert not kills.has_risen_lately(now=100)
    counters.write_text("pgfault 2\noom_kill 4\n")
    assert [kills.has_risen_lately(now) for now in (101, 110, 200)] == [True, True, False]


def test_the_whole_copy_that_generates_answers_is_counted_where_the_engine_has_none():
    def added(sizes, **given):
        answering = replace(sizes, answers=100, longest_answer=2256)
        # After a step down, fsdp spends no spare memory.
        with_copy, without = (chosen(each, 80, step_downs=1, **given).estimate.state for each in (answering, sizes))
        return with_copy - without

    assert added(LLAMA, type="fsdp") == added(WITH_LORA, type="fsdp") - 2 * 42_000_000 == 2 * 8_030_000_000
    assert added(WITH_LORA, type="ddp") == 2 * 42_000_000


def test_zero_2_has_a_second_bucket_to_fill_while_it_reduces_the_first():
    # With one rank, the stages shard nothing.
    first, second = (chosen(LLAMA, 400, ranks=1, type="deepspeed", deepspeed={"stage": stage}) for stage in (1, 2))
    assert second.estimate.state - first.estimate.state == 4 * 2**26
