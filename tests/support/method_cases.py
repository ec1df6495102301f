"""The engines and sizes under which a method is compared with the plain loop."""

from tests.support.cases import first_of_kind, in_matrix
from tests.support.trial import TWO

LORA = {"rank": 2, "alpha": 6}


def megatron(**degrees):
    return {"type": "megatron", "parallelism": degrees}


# Each case has a strategy, a number of nodes, and an adapter or None.
ENGINE_CASES = [
    first_of_kind({"type": "fsdp"}, TWO, LORA, id="fsdp-lora"),
    in_matrix({"type": "ddp"}, 1, LORA, id="ddp-lora"),
    in_matrix({"type": "ddp"}, 3, None, id="ddp-3"),
    in_matrix({"type": "fsdp", "activationCheckpointing": "full"}, TWO, None, id="fsdp"),
    in_matrix({"type": "deepspeed"}, TWO, None, id="zero-2"),
    in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, TWO, LORA, id="zero-3-lora"),
    in_matrix({"type": "megatron-fsdp"}, TWO, None, id="megatron-fsdp"),
    in_matrix(megatron(tensor=2), 2, LORA, id="megatron-tensor-lora"),
    in_matrix(megatron(pipeline=2), 4, None, id="megatron-pipeline-data"),
]
