"""Builds a trial's engine in real ranks and hands it to a function, without a training loop or a run folder."""

import importlib
import inspect
import logging
import multiprocessing
import os
import traceback
from multiprocessing.connection import wait

from finetune_api.messages import Assignment
from finetune_worker import strategies
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.common.processes import die_with_parent
from finetune_worker.common.sockets import listen_on
from finetune_worker.data.rows import TokenSequence
from finetune_worker.distributed.group import Group
from finetune_worker.methods.sft import loss_function
from finetune_worker.models.files import locate
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.storage.paths import Inputs
from finetune_worker.strategies.base import Setup

_FORKS = multiprocessing.get_context("forkserver")
LONGEST_SEQUENCE = 200


def build(spec, group, tokens=1000, **hints):
    chosen = {"type": spec.strategy.type.replace("auto", "ddp"), "micro_batch_tokens": tokens}
    spec = spec.model_copy(update={"strategy": spec.strategy.model_copy(update=chosen)})
    model_spec = ModelSpec(spec, locate(spec.model, Inputs("/", None)))
    return strategies.load(spec.strategy.type)(Setup(spec, group, model_spec, LONGEST_SEQUENCE, **hints))


def micro_batches_on_device(strategy, rows):
    return [batch.to(strategy.setup.group.device) for batch in strategy.micro_batches(rows)]


def accumulate_some_rows(strategy):
    """Runs the forward and backward passes of one step on a few short rows, which differ between the ranks."""
    rows = [[TokenSequence.of(list(range(start, start + 7)), [True] * 7)] for start in range(4)]
    strategy.accumulate(micro_batches_on_device(strategy, rows), loss_function(rows))


def runs_on_ranks(ranks=1, model=("llama", {}), **settings):
    """Makes a test out of `body(spec, group, *parameters)`, which runs in each rank and so may change its process."""

    def decorate(body):
        def test(make_trial, tiny_model, **parameters):
            trial = make_trial(tiny_model(model[0], **model[1]), **settings)
            on_ranks(trial, ranks, _run_body, body.__module__, body.__name__, parameters)

        # pytest reads the signature to learn which fixtures and parameters to pass.
        fixtures, own = (list(inspect.signature(each).parameters.values()) for each in (test, body))
        test.__signature__, test.body = inspect.Signature([*fixtures[:2], *own[2:]]), body
        return test

    return decorate


def _run_body(spec, group, module, name, parameters):
    """Finds a test's body by name. It cannot be pickled, because the test has taken its name in the module."""
    getattr(importlib.import_module(module), name).body(spec, group, **parameters)


def on_ranks(trial, ranks, work, *arguments, **edits):
    """Returns each rank's `work(spec, group, *arguments)`. `work` must be module-level, and return no tensor."""
    with trial.starting(ranks) as environment:
        return _run(trial, trial.spec(workers={"nodes": ranks}, **edits), environment, work, arguments)


def _run(trial, spec, environment, work, arguments):
    ranks = spec.workers.nodes
    listener = listen_on("127.0.0.1")
    given = {"order": "run", "job_name": "job", "job_uid": "uid", "attempt": 1, "nodes": ranks}
    given["leader"] = f"127.0.0.1:{listener.getsockname()[1]}"
    node_config = NodeConfig(trial.storage, trial.storage, trial.storage / "cache", single_host=True)
    processes, waiting, results = [], {}, {}
    try:
        for rank in range(ranks):
            ours, theirs = _FORKS.Pipe()
            launch = Launch(Assignment(**given, node_rank=rank), spec, node_config, 0)
            own = (launch, None if rank else listener, theirs, environment, work, arguments)
            processes.append(_FORKS.Process(target=_rank, args=own))
            processes[-1].start()
            theirs.close()
            waiting[ours] = rank
        pipes = list(waiting)
        while waiting:
            for pipe in wait(waiting):
                results[waiting.pop(pipe)], failure = pipe.recv()
                assert not failure, failure
    finally:
        listener.close()
        for process in processes:
            process.kill()
            process.join()
    return [results[rank] for rank in range(len(pipes))]


def _rank(launch, listener, pipe, environment, work, arguments):
    die_with_parent()
    os.environ.update(environment)
    logging.getLogger("finetune_worker").setLevel(logging.INFO)
    try:
        pipe.send((work(launch.spec, Group(launch, listener), *arguments), None))
    except Exception:
        pipe.send((None, traceback.format_exc()))
    # A rank that left now could break a collective that its peers are still in.
    pipe.poll(None)
    os._exit(0)
