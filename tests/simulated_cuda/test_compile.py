"""`strategy.compile` on simulated GPUs, where Dynamo captures nothing. All around the compiler can still run."""

import os

import pytest

from finetune_worker.strategies.compiling import CompiledRun
from tests.simulated_cuda.strategies import fsdp
from tests.support.compiling import assert_went_on_uncompiled, compiled_steps, warnings_in, watched
from tests.support.compiling_rank import runs_graphs_uncompiled_on_simulated_gpus
from tests.support.engines import accumulate_some_rows, build, on_ranks
from tests.support.reference import assert_parity, plain_curve
from tests.support.simulated_cuda import TALLY, gpu_operations

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.matrix]

SETTINGS = {"simulated_cuda": True, "data": {"shuffle": False}, "training": {"maxSteps": 3}, "lora": {"rank": 2}}
COMPILED = {"compile": True, "precision": "bf16"}


@pytest.mark.parametrize("strategy", [{"type": "ddp"}, fsdp()], ids=["ddp", "fsdp"])
def test_the_probe_and_the_attention_operator_work_on_gpus(make_trial, strategy):
    trial = watched(make_trial(**SETTINGS), (runs_graphs_uncompiled_on_simulated_gpus, [0, 1]))
    ended = trial.finish(2, strategy=strategy | COMPILED)
    assert (compiled_steps(trial), warnings_in(ended)) == ([True] * 3, []), trial.log
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.01, norm=0.05)
    assert trial.gpu_operations["attend_backward"] == trial.gpu_operations["_flash_attention_backward"] == {"bfloat16"}


def test_a_gpu_on_which_nothing_compiles_trains_uncompiled(make_trial):
    trial = make_trial(**SETTINGS)
    assert_went_on_uncompiled(trial, trial.finish(strategy=COMPILED), "goes on uncompiled")
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.01, norm=0.05)


def operations_of_a_step(spec, group, tally):
    runs_graphs_uncompiled_on_simulated_gpus()
    strategy = build(spec, group)
    CompiledRun(strategy.regions_to_compile())
    os.environ[TALLY] = str(tally)
    accumulate_some_rows(strategy)


def test_the_attention_operator_never_makes_the_host_wait(make_trial, tmp_path):
    on_ranks(make_trial(**SETTINGS), 1, operations_of_a_step, tmp_path / "tally", strategy=COMPILED)
    operations = gpu_operations(tmp_path / "tally").keys()
    assert {"attend", "attend_backward", "_flash_attention_backward"} <= operations
    assert not operations & {"_local_scalar_dense", "nonzero", "equal", "masked_select"}
