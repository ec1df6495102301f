"""Lets an engine with hard-coded CUDA calls train on the CPU, by patching torch for the rest of the process."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, Self

import torch

from finetune_worker.compat.patching import replace

_FACTORIES = ("empty", "ones", "tensor", "zeros")


class _CurrentDevice(str):
    """Stands for the current device's index, which engines both pass as a `device` and format after "cuda:"."""

    def __format__(self, _spec: str) -> str:
        return "0"


class _NoOpStream:
    """Stands for a CUDA stream or event. Work on the CPU is done when its call returns, so nothing needs ordering."""

    def __init__(self, *_args: Any, **_kwargs: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Self]:
        if name.startswith("__"):
            raise AttributeError(name)
        return lambda *_args, **_kwargs: self


@functools.cache
def redirect() -> None:
    """Redirects the CUDA calls that engines make, unless there is a GPU. A rank calls it before its engine starts."""
    if torch.cuda.is_available():
        return
    stream = _NoOpStream()
    replace(torch.cuda, "current_device", lambda: _CurrentDevice("cpu"))
    replace(torch.cuda, "synchronize", lambda device=None: None)
    replace(torch.cuda, "Stream", _NoOpStream)
    replace(torch.cuda, "Event", _NoOpStream)
    replace(torch.cuda, "current_stream", lambda device=None: stream)
    replace(torch.cuda, "default_stream", lambda device=None: stream)
    replace(torch.cuda, "stream", lambda stream: nullcontext())
    replace(torch.cuda, "is_current_stream_capturing", lambda: False)
    # torch lists the factories that obey `with torch.device` once, at the first use. If it listed our wrappers, the
    # originals would stop obeying, and `from_pretrained` would return a model that computes wrong results.
    with torch.device("cpu"):
        torch.empty(0)
    for name in _FACTORIES:
        replace(torch, name, _cpu_factory(getattr(torch, name)))
    replace(torch.Tensor, "cuda", lambda tensor, *_args, **_kwargs: tensor)
    replace(torch.Tensor, "type", _with_cuda_names(torch.Tensor.type))


def _cpu_factory(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Wraps a tensor factory so that it ignores a request for a CUDA device or for pinned memory."""

    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return factory(*args, **kwargs)

    return make


def _with_cuda_names(tensor_type: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps `Tensor.type` to give names such as torch.cuda.FloatTensor, by which engines tell dtypes apart."""

    def named(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = tensor_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return named
