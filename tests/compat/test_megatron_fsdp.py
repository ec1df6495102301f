"""Megatron-FSDP still has the behaviour that each of our patches works around, and the private names that we use.

When a test fails on unpatched Megatron-FSDP, its patch may no longer be needed. Megatron-FSDP is imported only in the
ranks, because importing it changes the process.
"""

import importlib
import inspect
import logging
import os
import signal
import subprocess
import sys
from dataclasses import fields

import pytest
import torch
import torch.distributed as dist

from finetune_worker.compat.patching import replace
from tests.support.engines import accumulate_some_rows, build, runs_on_ranks

pytestmark = pytest.mark.preload("finetune_worker.strategies.megatron", "finetune_worker.strategies.megatron_fsdp")


def sharded(sharding):
    return {"type": "megatron-fsdp", "fsdp": {"sharding": sharding}}


@runs_on_ranks()
def test_a_plain_import_takes_a_configuration_from_megatron_core_that_lacks_fields(spec, group):
    from finetune_worker.strategies.megatron_fsdp import compat

    ours = compat.param_and_grad_buffer
    assert ours.DistributedDataParallelConfig is compat.DistributedDataParallelConfig
    assert not ours.logger.isEnabledFor(logging.WARNING)

    del sys.modules[ours.__name__]
    stock = importlib.import_module(ours.__name__)
    assert stock.DistributedDataParallelConfig.__module__.startswith("megatron.core.")
    own, of_core = ({field.name for field in fields(each.DistributedDataParallelConfig)} for each in (ours, stock))
    source = inspect.getsource(stock)
    assert [name for name in own - of_core if f"ddp_config.{name}" in source]


@runs_on_ranks(2, strategy=sharded("grad-op"))
def test_shard_start_locates_this_ranks_elements_in_the_gathered_weight(spec, group):
    from finetune_worker.strategies.megatron_fsdp import compat

    strategy, starts = build(spec, group), set()
    for parameter_group in strategy._engine.param_and_grad_buffer.parameter_groups:
        buffer = parameter_group.main_weight_buffer or parameter_group.model_weight_buffer
        for weight, item in buffer.param_idx.items():
            start, shard = compat.shard_start(buffer, item), buffer.get_item(item, only_shard=True)
            assert torch.equal(shard, weight.view(-1)[start : start + len(shard)])
            starts.add(start)
    assert (max(starts) > 0) == (group.rank == 1)


@pytest.mark.parametrize("patched", [False, True])
@runs_on_ranks(2, strategy=sharded("none"))
def test_replicas_all_reduce_their_gradients_only_if_we_mark_the_last_micro_batch(spec, group, patched):
    from finetune_worker.strategies.megatron_fsdp import compat

    if not patched:
        replace(compat, "set_last_micro_batch", lambda engine, is_last: None)
    strategy = build(spec, group)
    accumulate_some_rows(strategy)
    squares = group.control.all_gather(strategy.gradient_squares().item())
    assert (squares[0] == squares[1]) == patched


@pytest.mark.parametrize("patched", [False, True])
@runs_on_ranks(2, strategy=sharded("full"))
def test_megatron_fsdp_coalesces_its_collectives_unless_we_make_them_blocking(spec, group, patched):
    from finetune_worker.strategies.megatron_fsdp import on_cpu

    if not patched:
        replace(on_cpu, "make_collectives_blocking", lambda: None)
    strategy, finished = build(spec, group), []
    all_gather = dist.all_gather_into_tensor

    def watched_all_gather(**options):
        work = all_gather(**options)
        finished.append(patched and work.is_completed())
        return work

    replace(dist, "all_gather_into_tensor", watched_all_gather)
    with torch.profiler.profile() as profile:
        accumulate_some_rows(strategy)
    collectives = {event.name for event in profile.events() if event.name.startswith("c10d::")}
    assert collectives
    assert (any("coalesced" in name for name in collectives), set(finished)) == (not patched, {patched})


# This needs neither a second rank nor Megatron-FSDP, and frees no tensor.
STRESS = """
import sys, torch, torch.distributed as dist
name, threads, count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
options = dist.ProcessGroupGloo._Options()
options._devices, options._threads = [dist.ProcessGroupGloo.create_device(interface="lo")], threads
gloo = dist.ProcessGroupGloo(dist.HashStore(), 0, 1, options)
start = {
    "allgather_coalesced": lambda out, part: gloo.allgather_coalesced([[out]], [part]),
    "allgather": lambda out, part: gloo._allgather_base(out, part),
    "reduce_scatter": lambda out, part: gloo._reduce_scatter_base(out, part),
}[name]
tensors = [(torch.zeros(4), torch.zeros(4)) for _ in range(100)]
for _ in range(count // 100):
    for work in [start(*pair) for pair in tensors]:
        work.wait()
"""


@pytest.mark.slow
@pytest.mark.matrix
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="gloo's threads race only on two cores")
@pytest.mark.parametrize(
    ("name", "threads", "crashes"),
    [
        ("allgather_coalesced", 2, True),
        ("allgather_coalesced", 1, False),
        ("allgather", 2, False),
        ("reduce_scatter", 2, False),
    ],
)
def test_coalesced_all_gathers_corrupt_the_heap_when_two_of_gloos_threads_finish_them(name, threads, crashes):
    # A crash takes some tens of thousands of collectives.
    count = 5_000_000 if crashes else 300_000
    ended = subprocess.run([sys.executable, "-c", STRESS, name, str(threads), str(count)], capture_output=True)
    assert ended.returncode in ((-signal.SIGABRT, -signal.SIGSEGV, -signal.SIGBUS) if crashes else (0,)), ended.stderr
