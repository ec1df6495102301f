"""On simulated GPUs, context parallelism and selective checkpointing give the plain loop's curve."""

import pytest

from tests.simulated_cuda.strategies import DDP, fsdp, megatron, megatron_fsdp, zero
from tests.support.cases import first_of_kind, in_matrix
from tests.support.models import SPECIAL_PATHS
from tests.support.reference import assert_parity, plain_curve

pytestmark = pytest.mark.simulated_cuda

LLAMA, SINKS = ("llama", {}), SPECIAL_PATHS["sinks"][:2]


@pytest.mark.parametrize(
    ("strategy", "context", "model"),
    [
        first_of_kind(fsdp(), 2, LLAMA, id="fsdp"),
        in_matrix(DDP, 3, LLAMA, id="ddp-uneven-heads"),
        in_matrix(fsdp(), 2, SINKS, id="fsdp-sinks-and-window"),
        in_matrix(zero(3), 2, LLAMA, id="zero-3"),
        in_matrix(megatron_fsdp(), 2, LLAMA, id="megatron-fsdp"),
        in_matrix(
            megatron(),
            2,
            ("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
            id="megatron-window",
        ),
    ],
)
def test_both_together_reach_flash_attention(make_trial, tiny_model, strategy, context, model):
    strategy = strategy | {"parallelism": {"context": context}, "activationCheckpointing": "selective"}
    spec = {"data": {"shuffle": False}, "training": {"maxSteps": 3}}
    trial = make_trial(tiny_model(model[0], **model[1]), simulated_cuda=True, **spec)
    trial.finish(context, strategy=strategy | {"precision": "bf16", "microBatchTokens": 150})
    assert_parity(trial.curve, plain_curve(trial.spec()), loss=0.01, norm=0.15 if model is SINKS else 0.05)
    assert "bfloat16" in trial.gpu_operations["_flash_attention_backward"]
