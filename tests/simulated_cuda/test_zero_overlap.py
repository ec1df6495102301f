"""ZeRO reduces gradients on a stream of its own, while the backward pass goes on."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.simulated_cuda.strategies import zero
from tests.support.cases import in_matrix
from tests.support.engines import build, micro_batches_on_device, on_ranks

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.slow]

ROWS = [[TokenSequence.of(list(range(start, start + 9)), [True] * 9)] for start in range(2)]


class _Order(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, _types, arguments=(), options=None):
        if operator.namespace == "c10d" and "reduce" in operator.__name__:
            is_aside = torch.cuda.current_stream() is not torch.cuda.default_stream()
            self.events.append("reduction" if is_aside else "reduction that holds the pass up")
        elif "silu_backward" in operator.__name__:
            self.events.append("layer")
        # The simulation would take an operator's `device` for a request of the host.
        with torch._C.DisableTorchFunction():
            return operator(*arguments, **options or {})


def events_of_a_backward_pass(spec, group):
    strategy = build(spec, group)
    with _Order() as order:
        strategy.accumulate(micro_batches_on_device(strategy, ROWS), loss_function(ROWS))
    return order.events


@pytest.mark.parametrize("stage", [2, in_matrix(3, id="3")])
def test_reductions_are_queued_aside_before_the_last_layer_has_its_gradients(make_trial, tiny_model, stage):
    trial = make_trial(tiny_model(num_hidden_layers=4), simulated_cuda=True, strategy=zero(stage, precision="bf16"))
    for events in on_ranks(trial, 2, events_of_a_backward_pass):
        assert set(events) == {"layer", "reduction"}
        assert "layer" in events[events.index("reduction") :]
