"""The settings and the private names of torch's compiler that `strategy.compile` needs."""

import importlib
import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _SetExcludeDispatchKeyGuard
from torch._dynamo import config as dynamo_config
from torch._dynamo import exc, mark_dynamic
from torch._dynamo.utils import counters
from torch._functorch import config as functorch_config
from torch._inductor.runtime.cache_dir_utils import cache_dir
from torch.distributed.fsdp import FSDPModule
from tqdm import tqdm

from finetune_worker.common.errors import first_line

_INDUCTOR_OPTIONS = {
    # Fused kernels round where the uncompiled ones do, so a probe can be strict, and evaluation agrees with training.
    "emulate_precision_casts": True,
    # Dropout draws the masks that it would draw uncompiled.
    "fallback_random": True,
    # This fusion makes a kernel valid only for large numbers of tokens.
    "triton.mix_order_reduction": False,
    # Each rank would otherwise keep up to 32 processes, each with a copy of torch.
    "compile_threads": 1,
}
_AUTOGRAD_KEYS = ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView")
_COMPILED_CODE = ("torch._inductor.", "torch._functorch._aot_autograd.")


class TooManyCompilations(Exception):
    """The calls differ in more ways than the limit on compilations allows."""


def compile_whole(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles a function as one graph, in which only the sizes that `let_vary` has marked may change."""
    options: dict[str, Any] = _INDUCTOR_OPTIONS
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def let_vary(tensor: Tensor, dimension: int, usual_size: int) -> None:
    """Marks a size as variable. Kernels would otherwise be laid out for the size at which they were compiled."""
    mark_dynamic(tensor, dimension, hint_override=usual_size)


@contextmanager
def compiling(limit: int) -> Iterator[None]:
    """Inside, each function may be compiled up to `limit` times."""
    # Inductor's hidden progress bar would make a semaphore, which a rank's exit leaks with a warning.
    tqdm.set_lock(threading.RLock())
    # This logger warns every user of a checkpointing policy against in-place operators, which the layers do not have.
    logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    # Inductor reads the number of its threads in some places that a function's own options do not reach.
    inductor_config = importlib.import_module("torch._inductor.config")
    try:
        with (
            torch.compiler.set_stance("default"),
            # The package `kernels` sets a variable around attention, and resets it, which need not be done again.
            dynamo_config.patch(recompile_limit=limit, skip_fwd_side_effects_in_bwd_under_checkpoint=True),
            # Every engine runs its backward passes outside autocast.
            functorch_config.patch(backward_pass_autocast="off"),
            inductor_config.patch(compile_threads=1),
        ):
            yield
    except exc.FailOnRecompileLimitHit as error:
        raise TooManyCompilations from error


def is_refusal_to_recompile(error: Exception) -> bool:
    """Whether the stance "fail_on_recompile" has raised this. It does so before any of the function has run."""
    return type(error) is RuntimeError and str(error).startswith("Detected recompile")


def is_from_compiled_code(error: BaseException) -> bool:
    """Whether the error was raised in a compiled graph, of the forward or the backward pass."""
    trace = error.__traceback__
    while trace and not trace.tb_frame.f_globals.get("__name__", "").startswith(_COMPILED_CODE):
        trace = trace.tb_next
    return trace is not None


def describe(error: BaseException) -> str:
    """Names the error behind the compiler's wrappers of it, whose messages begin with general advice."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return f"{type(error).__name__}: {first_line(error).rstrip('.')}"


def compilations() -> int:
    """Counts the graphs that Dynamo has captured in this process."""
    return counters["stats"]["unique_graphs"]


def cache_hits() -> int:
    """Counts the captured graphs whose compiled forward and backward passes were found in the cache."""
    return counters["aot_autograd"]["autograd_cache_hit"]


def cache_folder() -> Path:
    """Returns Inductor's cache on this machine: TORCHINDUCTOR_CACHE_DIR, or else one among the temporary files."""
    return Path(cache_dir())


@contextmanager
def autograd_inside_operator() -> Iterator[None]:
    """Lets the body of a custom operator record a graph. The dispatcher has turned autograd off there."""
    with ExitStack() as guards, torch.enable_grad():
        for key in _AUTOGRAD_KEYS:
            guards.enter_context(_SetExcludeDispatchKeyGuard(getattr(DispatchKey, key), False))
        yield


def bare_copy(module: torch.nn.Module, copy_child: Callable[[Any], Any], **attributes: Any) -> torch.nn.Module:
    """Returns a module of the same class, with copies of its children, and without hooks or a replaced `forward`.

    It shares the original's table of parameters, so it sees those that a sharded engine swaps in. Of `attributes`, it
    takes those that the original has.
    """
    bare: Any = object.__new__(next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule)))
    torch.nn.Module.__init__(bare)
    own = {name: value for name, value in vars(module).items() if name not in vars(bare) and name != "forward"}
    children = {name: None if child is None else copy_child(child) for name, child in module._modules.items()}
    vars(bare).update(own, _parameters=module._parameters, _buffers=module._buffers, _modules=children)
    vars(bare).update({name: value for name, value in attributes.items() if name in own})
    return bare
