"""`strategy.compile` on simulated GPUs, where Dynamo captures nothing. All around the compiler can still run."""

import pytest

from tests.simulated_cuda.strategies import fsdp
from tests.support.compiling import assert_went_on_uncompiled, compiled_steps, warnings_in, watched
from tests.support.compiling_rank import runs_graphs_uncompiled_on_simulated_gpus
from tests.support.reference import assert_parity, plain_curve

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
