"""In a trial that asks for it, a rank reports what it has compiled, and gets planted faults of `strategy.compile`.

The faults import what they change, so that a rank without one imports only what the product does.
"""

import itertools
import json
import os
import sys
from collections import Counter
from pathlib import Path

import torch
from torch._dynamo import convert_frame
from torch._dynamo.utils import counters
from torch._inductor import config as inductor_config
from torch.autograd.function import BackwardCFunction

from finetune_worker.common import heartbeat
from finetune_worker.trainer import attempt
from finetune_worker.trainer.loop import Loop

PLAN = "COMPILER_PLAN"

_build, _counts = attempt.build, Counter()


def _build_as_planned(context):
    if PLAN not in os.environ:
        return _build(context)
    plan = json.loads(os.environ[PLAN])
    # Inductor would start Python and import torch for each kind of vector instruction, to see whether it works.
    inductor_config.cpp.vec_isa_ok = True
    for name, ranks in plan["faults"]:
        if context.group.rank in ranks:
            globals()[name]()
    components = _build(context)
    _counts["graphs_before_the_loop"] = counters["stats"]["unique_graphs"]
    _count_compiled_backward_passes()
    path = Path(plan["folder"], f"compiler-{context.group.rank}.json")
    Loop._step, Loop._evaluate = _reporting(Loop._step, path), _reporting(Loop._evaluate, path)
    return components


attempt.build = _build_as_planned


def _count_compiled_backward_passes():
    function_of = BackwardCFunction._get_user_fn

    def counting(node):
        _counts["compiled_backward_passes"] += type(node).__name__ == "CompiledFunctionBackward"
        return function_of(node)

    BackwardCFunction._get_user_fn = counting


def _reporting(function, path):
    def call(*arguments):
        result = function(*arguments)
        report = {
            "compilations": sum(convert_frame.FRAME_COMPILE_COUNTER.values()),
            "graphs": counters["stats"]["unique_graphs"],
            "cache_hits": counters["aot_autograd"]["autograd_cache_hit"],
            "cache_misses": counters["inductor"]["fxgraph_cache_miss"],
            "modules": sorted(sys.modules),
        }
        path.with_suffix("").write_text(json.dumps(report | _counts))
        path.with_suffix("").replace(path)
        return result

    return call


def _change_attentions_gradients(change):
    from finetune_worker.models.compiled.opaque_attention import _Record

    backward = _Record.backward
    _Record.backward = lambda *arguments: change(backward(*arguments))


def has_no_compiler():
    os.environ["PATH"] = "/no/such/folder"


def has_compiling_turned_off():
    os.environ["TORCHDYNAMO_DISABLE"] = "1"


def gives_up_after_two_seconds():
    from finetune_worker.strategies import compiling

    compiling.LIMIT_SECONDS = 2


def computes_wrong_gradients():
    _change_attentions_gradients(lambda gradients: [gradient * 1.02 for gradient in gradients])


def evaluates_wrongly():
    from finetune_worker.models.compiled.layers import _Layer

    compiled = _Layer.compiled
    _Layer.compiled = lambda layer, call: compiled(layer, call) + (0 if call.training else 0.01)


def fails_in_the_backward_pass_of_step_3():
    def fail(gradients):
        if heartbeat._activity == "training step 3":
            raise ArithmeticError("planted")
        return gradients

    _change_attentions_gradients(fail)


def breaks_a_guard_in_step_3():
    """Every graph has a guard on this setting."""
    step = Loop._step

    def with_other_settings(loop, number):
        torch.use_deterministic_algorithms(number == 3)
        return step(loop, number)

    Loop._step = with_other_settings


def runs_graphs_uncompiled_on_simulated_gpus():
    """Dynamo compiles nothing under the simulation, and the simulation does not see into an operator by itself."""
    from finetune_worker.compat import compiler
    from finetune_worker.models.compiled import layers, opaque_attention
    from tests.support.simulated_cuda.dispatch import Dispatch
    from tests.support.simulated_cuda.requests import Requests

    def simulated(function):
        def call(*args, **kwargs):
            with torch._C._EnableTorchFunction(), Requests(), Dispatch():
                return function(*args, **kwargs)

        return call

    layers.compile_whole, compiler.compilations = lambda function: function, itertools.count().__next__
    ticket_for, record = opaque_attention.ticket_for, opaque_attention._Record
    opaque_attention.ticket_for = lambda value, on: ticket_for(simulated(value) if callable(value) else value, on)
    record.backward = simulated(record.backward)
