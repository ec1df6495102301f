"""Keeps bitsandbytes out of a process that does not need it, and off the network in one that does.

Importing it initialises CUDA, which the process that ranks are forked from must never do. On some CPUs it also fetches
a kernel from the Hub and runs it.
"""

import functools
import logging
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from peft.tuners.lora import model as peft_lora

from finetune_worker.errors import InvalidModel


@contextmanager
def injecting() -> Iterator[None]:
    """For PEFT to add an adapter to a plain model. It would import bitsandbytes whenever that is installed."""
    with (
        patch.multiple(peft_lora, is_bnb_available=lambda: False, is_bnb_4bit_available=lambda: False),
        # Of ties and exclusions, which the blueprint deals with.
        warnings.catch_warnings(action="ignore"),
    ):
        yield


@functools.cache
def bitsandbytes() -> Any:
    """Its `functional` module."""
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
    modules: dict[str, Any] = sys.modules
    kernels, modules["kernels"] = modules.get("kernels"), None
    try:
        from bitsandbytes import functional
    except ModuleNotFoundError:
        raise InvalidModel(
            "model.quantization nf4 needs the package bitsandbytes, which the workers do not have. Install it there."
        ) from None
    finally:
        del modules["kernels"]
        if kernels:
            modules["kernels"] = kernels
    return functional
