"""Each CUDA call that the engines make still fails without a GPU, and works once it is redirected to the CPU."""

from contextlib import suppress

import pytest
import torch
from torch.utils._device import _device_constructors

from finetune_worker.compat import cuda_on_cpu
from tests.compat.forked import in_fork

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="Nothing is redirected where there is a GPU.")


def run_in_a_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        return True


# Each call is named for the attribute that it needs, and is true if it gives what an engine expects.
CALLS = {
    "cuda.current_device": lambda: f"cuda:{torch.cuda.current_device()}" == "cuda:0",
    "cuda.current_device as a device": lambda: torch.ones(1).to(torch.cuda.current_device()).is_cpu,
    "cuda.synchronize": lambda: torch.cuda.synchronize() is None,
    "cuda.Stream": lambda: torch.cuda.Stream().record_event(),
    "cuda.Event": lambda: torch.cuda.Event().query(),
    "cuda.current_stream": lambda: torch.cuda.current_stream().record_event(),
    "cuda.default_stream": lambda: torch.cuda.default_stream().record_event(),
    "cuda.stream": run_in_a_stream,
    "cuda.is_current_stream_capturing": lambda: not torch.cuda.is_current_stream_capturing(),
    "empty": lambda: torch.empty(1, device="cuda").is_cpu,
    "empty in pinned memory": lambda: torch.empty(1, pin_memory=True).is_cpu,
    "ones": lambda: torch.ones(1, device="cuda:0").is_cpu,
    "tensor": lambda: torch.tensor([1], device="cuda").is_cpu,
    "zeros": lambda: torch.zeros(1, device=torch.device("cuda")).is_cpu,
    "Tensor.cuda": lambda: torch.ones(1).cuda().is_cpu,
    "Tensor.type": lambda: torch.ones(1).type() == "torch.cuda.FloatTensor",
}


def working_calls(redirected):
    if redirected:
        cuda_on_cpu.redirect()
    working = set()
    for name, call in CALLS.items():
        with suppress(RuntimeError, AssertionError):
            working |= {name} if call() else set()
    return working


def test_none_of_the_calls_works_in_plain_torch():
    assert in_fork(working_calls, False) == set()


def is_made_on_the_default_device():
    _device_constructors.cache_clear()
    cuda_on_cpu.redirect()
    with torch.device("meta"):
        return torch.empty(1).is_meta


def test_a_redirected_factory_still_obeys_the_default_device():
    assert in_fork(is_made_on_the_default_device)


def test_all_of_the_calls_work_once_redirected():
    assert in_fork(working_calls, True) == set(CALLS)
