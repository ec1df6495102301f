"""Holds the patches that Megatron-FSDP needs only in a rank that has no GPU, beyond those of `cuda_on_cpu`."""

from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any

import torch.distributed as dist

from finetune_worker.compat import cuda_on_cpu
from finetune_worker.compat.patching import replace
from finetune_worker.strategies.megatron_fsdp.compat import param_and_grad_buffer


def apply_patches() -> None:
    """Patches Megatron-FSDP and torch for the rest of the process."""
    cuda_on_cpu.redirect()
    make_collectives_blocking()


def make_collectives_blocking() -> None:
    """Makes each collective run alone, and finish before its call returns, because coalesced ones corrupt the heap.

    gloo's two threads store the name of each finished collective in one std::string, with no lock. Only a coalesced
    all-gather's name is long enough to be on the heap, where two such writes at once free it twice.
    """
    all_gather = dist.all_gather_into_tensor

    def all_gather_and_wait(*args: Any, **kwargs: Any) -> Any:
        if (work := all_gather(*args, **kwargs)) is not None:
            work.wait()
        return work

    finished = SimpleNamespace(wait=lambda: None)
    replace(dist, "all_gather_into_tensor", all_gather_and_wait)
    replace(param_and_grad_buffer, "_coalescing_manager", lambda *_args, **_kwargs: nullcontext(finished))
