"""DeepSpeed still has the behaviour that each of our patches works around, and the private names that we use.

When a test fails on unpatched DeepSpeed, its patch may no longer be needed. DeepSpeed is imported only in the ranks,
because importing it changes the process.
"""

import importlib
import logging
import os
import subprocess
import weakref

import pytest
import torch

from finetune_worker.compat.patching import replace
from tests.support.engines import runs_on_ranks
from tests.support.waiting import wait_for

pytestmark = pytest.mark.preload("finetune_worker.strategies.deepspeed")

ONES = torch.ones(1, 4)


def start_without_cpu_patches():
    from finetune_worker.strategies.deepspeed import compat

    compat.silence_warnings()
    compat.disable_compiled_ops()
    compat.deepspeed.init_distributed("gloo", auto_mpi_discovery=False, dist_init_required=False)
    return compat, compat.deepspeed


def config_of(stage, **more):
    return {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": stage}, **more}


def linear(first=0):
    """Returns a layer whose twelve weights count up from `first`."""
    layer = torch.nn.Linear(4, 3, bias=False)
    layer.weight.data = torch.arange(12.0).view(3, 4) + first
    return layer


def our_engine(layer, config):
    from finetune_worker.strategies.deepspeed.compat import ZeroEngine

    return ZeroEngine(layer, torch.optim.AdamW(layer.parameters()), config)


def stock_engine(layer, config):
    import deepspeed

    return deepspeed.initialize(model=layer, optimizer=torch.optim.AdamW(layer.parameters()), config=config)[0]


@runs_on_ranks()
def test_deepspeed_takes_its_accelerator_from_the_environment(spec, group):
    _, deepspeed = start_without_cpu_patches()
    assert deepspeed.get_accelerator().device_name() == os.environ["DS_ACCELERATOR"] == "cpu"

    replace(deepspeed.accelerator.real_accelerator, "ds_accelerator", None)
    os.environ["DS_ACCELERATOR"] = "abacus"
    with pytest.raises(ValueError, match="abacus"):
        deepspeed.get_accelerator()


@runs_on_ranks()
def test_the_engine_warns_through_the_logger_that_we_silence(spec, group):
    from finetune_worker.strategies.deepspeed import compat

    logger = compat.deepspeed.runtime.engine.logger
    assert logger.isEnabledFor(logging.WARNING)
    compat.silence_warnings()
    assert not logger.isEnabledFor(logging.WARNING)


@runs_on_ranks()
def test_deepspeed_probes_the_compilers_unless_told_that_no_op_is_compatible(spec, group):
    from finetune_worker.strategies.deepspeed import compat

    deepspeed, probes = compat.deepspeed, []
    build_shm_op = importlib.import_module("deepspeed.comm.torch").build_shm_op
    replace(deepspeed.ops, "_probe_compatible_ops", lambda: probes.append("probed") or {})
    build_shm_op()
    assert probes == ["probed"]

    del deepspeed.ops.__compatible_ops__
    start_without_cpu_patches()
    assert build_shm_op() is None
    assert probes == ["probed"]


@runs_on_ranks(2)
def test_only_the_stock_engine_broadcasts_the_weights_of_rank_0(spec, group):
    start_without_cpu_patches()
    assert stock_engine(linear(group.rank), config_of(1)).module.weight[0, 0] == 0
    assert our_engine(linear(group.rank), config_of(1)).module.weight[0, 0] == group.rank


@runs_on_ranks()
def test_only_the_stock_engine_has_no_zero_optimizer_for_stage_1_in_bf16(spec, group):
    start_without_cpu_patches()
    config = config_of(1, bf16={"enabled": True}, data_types={"grad_accum_dtype": "fp32"})
    stock, ours = stock_engine(linear(), config).optimizer, our_engine(linear(), config).optimizer
    for name in ("single_partition_of_fp32_groups", "loss_scaler"):
        assert not hasattr(stock, name)
        assert hasattr(ours, name)


@pytest.mark.parametrize("stage", [2, 3])
@runs_on_ranks()
def test_a_step_divides_the_gradient_by_our_loss_scale(spec, group, stage):
    compat, _ = start_without_cpu_patches()
    engine = our_engine(linear(), config_of(stage, gradient_clipping=1.0))
    engine.backward(engine(ONES).sum() * 8)
    with compat.unscaling_by(engine.optimizer, 8.0):
        engine.step()
    assert float(engine.get_global_grad_norm()) == pytest.approx(12**0.5)
    assert engine.optimizer.loss_scale == 1


@runs_on_ranks(2)
def test_the_fragment_mapping_locates_a_weight_in_the_master_partition(spec, group):
    compat, _ = start_without_cpu_patches()
    model = torch.nn.Sequential(linear(), torch.nn.Linear(3, 1, bias=False))
    partitions = our_engine(model, config_of(2)).optimizer.single_partition_of_fp32_groups

    mapping = compat.fragment_mapping(model[0].weight)
    in_weight, in_partition = mapping.lp_fragment_address, mapping.hp_fragment_address
    assert (in_weight.start, in_weight.numel) == [(0, 8), (8, 4)][group.rank]
    fragment = partitions[mapping.param_group_index].narrow(0, in_partition.start, in_partition.numel)
    assert fragment.tolist() == list(range(in_weight.start, in_weight.start + in_weight.numel))
    assert (compat.fragment_mapping(model[1].weight) is None) == (group.rank == 0)


@runs_on_ranks(2)
def test_only_the_stock_conversion_to_stage_3_broadcasts_the_weights_of_rank_0(spec, group):
    compat, deepspeed = start_without_cpu_patches()
    stock, ours = linear(100 * group.rank), linear(100 * group.rank)
    zero_init = deepspeed.zero.Init(module=stock, config_dict_or_path=config_of(3), dtype=torch.float32)
    compat.partition_without_broadcast(zero_init, ours.weight)
    assert stock.weight.ds_tensor[0] == 6 * group.rank
    assert ours.weight.ds_tensor[0] == 106 * group.rank


@runs_on_ranks()
def test_stage_3_uses_new_master_weights_only_once_they_are_copied_to_the_model(spec, group):
    compat, _ = start_without_cpu_patches()
    engine = our_engine(linear(), config_of(3, bf16={"enabled": True}))
    (partition,) = engine.optimizer.fp32_partitioned_groups_flat
    partition.data.fill_(5)
    assert engine.module.weight.ds_tensor.tolist() == list(range(12))
    compat.copy_master_partition_to_model(engine.optimizer, 0)
    assert engine.module.weight.ds_tensor.tolist() == [5] * 12


@runs_on_ranks(2)
def test_a_saved_view_keeps_a_released_weight_in_memory_unless_it_is_saved_by_reference(spec, group):
    from finetune_worker.models.saved_views import weights_by_reference

    _, deepspeed = start_without_cpu_patches()
    layer = linear()
    deepspeed.zero.Init(module=layer, config_dict_or_path=config_of(3), dtype=torch.float32)

    def use_and_release():
        layer.weight.all_gather()
        storage = weakref.ref(layer.weight.untyped_storage())
        output = torch.ones(4, requires_grad=True) @ layer.weight[1]
        layer.weight.partition()
        return output, storage

    plain_output, plainly_saved = use_and_release()
    with weights_by_reference():
        output, storage = use_and_release()
    # gloo's thread may hold what it has gathered for a moment longer.
    wait_for(lambda: storage() is None, "the gathered weight to be freed")
    assert plainly_saved() is not None
    assert plain_output.grad_fn
    assert output.grad_fn


@runs_on_ranks()
def test_deepspeed_refuses_fp16_on_a_cpu_without_its_instructions_unless_patched(spec, group):
    from finetune_worker.strategies.deepspeed import on_cpu

    start_without_cpu_patches()
    replace(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: False)
    config = config_of(2, fp16={"enabled": True})
    with pytest.raises(ValueError, match="fp16 is not supported"):
        our_engine(linear(), config)
    on_cpu.allow_fp16()
    assert our_engine(linear(), config)(ONES.half()).tolist() == [[6, 22, 38]]


@runs_on_ranks()
def test_stage_3_runs_numactl_in_a_backward_pass_unless_patched(spec, group):
    from finetune_worker.strategies.deepspeed import on_cpu

    start_without_cpu_patches()
    engine, programs = our_engine(linear(), config_of(3)), []
    replace(subprocess, "check_output", lambda command: programs.append(command[0]) or b"available: 1 nodes")

    def programs_of_a_step():
        programs.clear()
        engine.backward(engine(ONES).sum())
        engine.step()
        return set(programs)

    assert programs_of_a_step() == {"numactl"}
    on_cpu.skip_numactl()
    assert programs_of_a_step() == set()


@runs_on_ranks()
def test_deepspeed_refuses_to_overlap_stage_1_when_the_loop_counts_the_micro_batches(spec, group):
    start_without_cpu_patches()
    config = config_of(1, managed_gradient_accumulation=False)
    config["zero_optimization"]["overlap_comm"] = True
    with pytest.raises(AssertionError, match="overlap_comm only with ZeRO stage 2"):
        our_engine(linear(), config)
