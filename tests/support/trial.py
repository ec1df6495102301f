"""Runs attempts of a job with real ranks, forked from one warm process that all the tests share."""

import asyncio
import fcntl
import json
import os
import shutil
import signal
import uuid
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from finetune_api.messages import Assignment, Outcome, RunReport
from finetune_api.spec import Spec
from finetune_operator.manifests.merge import merge
from finetune_worker.agent.ranks import NodeRanks
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.common.sockets import listen_on
from tests.support.replicas import Replicas
from tests.support.simulated_cuda import GPUS, TALLY, forking, gpu_operations

NAME = "trial"
# For tests that are worth running on a single GPU too.
TWO = min(2, torch.cuda.device_count() or 2)


def read_metrics(text):
    return [read_json(line) for line in text.splitlines()]


def read_json(text):
    """Strictly: Python alone takes NaN and Infinity."""
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


@dataclass
class Ended:
    outcome: Outcome
    report: RunReport


def send(number, rank=0):
    """An interruption: a signal to one rank."""
    return lambda pids: os.kill(pids[rank], number)


def _require_gpus(ranks):
    """Where the tests see GPUs at all, as under --cuda. NCCL needs one for each rank."""
    if 0 < (gpus := torch.cuda.device_count()) < ranks:
        pytest.skip(f"needs {ranks} GPUs, and there are {gpus}")


class Trial:
    """One job and its run folder. Keyword arguments are laid over the spec.

    With `simulated_cuda`, the ranks' host has as many simulated GPUs as `gpus` says. Both may change between attempts.
    A job with rollouts.replicas gets real replica processes for each attempt. They are in `replicas` meanwhile.
    """

    def __init__(self, storage, model, rows, /, simulated_cuda=False, **spec):
        self.simulated_cuda, self.gpus = simulated_cuda, 8
        self.storage = Path(storage)
        self.folder = self.storage / NAME
        defaults = {
            "model": {"path": str(model)},
            "data": {"train": [{"path": str(rows)}]},
            "training": {"maxSteps": 8, "batchSize": 5, "learningRate": 1e-3},
            "strategy": {"precision": "fp32"},
            "failurePolicy": {"hangTimeoutSeconds": 120},
        }
        self.settings = merge(defaults, spec)
        self.environment = {"SABOTAGE": str(self.storage / "sabotage.json")}
        # Whether the ranks' output goes to the run folder's logs/, as it does under a node agent.
        self.keeps_logs = False
        self.replicas = None
        self._uid, self._attempt = uuid.uuid4().hex, 0

    def sabotage(self, *faults):
        """Instead of any earlier ones. sabotage.py describes them."""
        (self.storage / "sabotage.json").write_text(json.dumps(faults))

    def spec(self, **edits):
        # 24 nodes, unless told otherwise, so that any parallel degrees divide them.
        return Spec.model_validate(merge(merge({"workers": {"nodes": 24}}, self.settings), edits))

    def attempt(self, nodes=1, when=None, interrupt=None, assignment=None, on_report=lambda report: None, **edits):
        """Runs one attempt to its end. `interrupt` gets the ranks' pids `when` a step has finished, or just after.

        Instead of a step, `when` may be a condition on rank 0's report.
        """
        self._attempt += 1
        given = {"order": "run", "job_name": NAME, "job_uid": self._uid, "attempt": self._attempt, "nodes": nodes}
        spec = self.spec(**merge(edits, {"workers": {"nodes": nodes}}))
        with self.starting(nodes * spec.workers.processes) as environment:
            self.storage.mkdir(exist_ok=True)
            (self.storage / "environment.json").write_text(json.dumps(environment))
            given |= assignment or {}
            with self.keeping_replicas() if spec.rollout_replicas and not self.replicas else nullcontext():
                if spec.rollout_replicas:
                    self.replicas.serve(Assignment(**given), spec, environment)
                    for _ in range(spec.rollout_replicas - len(self.replicas.running)):
                        self.replicas.add()
                return asyncio.run(self._run(spec, given, when, interrupt, on_report))

    @contextmanager
    def keeping_replicas(self):
        """Meanwhile, replicas outlive attempts, as rollout pods do."""
        self.replicas = Replicas(self.storage)
        try:
            yield self.replicas
        finally:
            self.replicas.close()
            self.replicas = None

    @contextmanager
    def starting(self, ranks):
        """Meanwhile, ranks are forked from the warm process that suits this trial. Gives the variables for them."""
        if self.simulated_cuda:
            with forking():
                yield {GPUS: str(self.gpus), TALLY: str(self.storage / "gpu-operations")} | self.environment
        else:
            _require_gpus(ranks)
            yield self.environment

    def finish(self, nodes=1, **edits):
        ended = self.attempt(nodes, **edits)
        assert ended.outcome.kind == "Succeeded", f"{ended.outcome}\n{self.log}"
        return ended

    def run_until(self, step, nodes=1, **edits):
        """Leaves the folder as a run that was stopped after exactly this step would."""
        every_step = {"everySteps": 1, "keep": 1000}
        ended = self.attempt(nodes, step, send(signal.SIGTERM), checkpoint=every_step, **edits)
        assert ended.outcome.kind in ("Stopped", "Succeeded"), f"{ended.outcome}\n{self.log}"
        for checkpoint in self.checkpoints:
            if int(checkpoint.name.split("-")[1]) > step:
                shutil.rmtree(checkpoint)
        (self.folder / "result.json").unlink(missing_ok=True)
        return ended

    @property
    def checkpoints(self):
        return sorted((self.folder / "checkpoints").glob("step-*"))

    @property
    def log(self):
        return (self.storage / "ranks.log").read_text()

    @property
    def gpu_operations(self):
        """The operators that have run on simulated GPUs, each with its floating dtypes, as {"mm": {"bfloat16"}}."""
        return gpu_operations(self.storage / "gpu-operations")

    @property
    def metrics(self):
        return read_metrics((self.folder / "metrics.jsonl").read_text())

    @property
    def curve(self):
        return [(line["loss"], line.get("gradNorm")) for line in self.metrics]

    async def _run(self, spec, given, when, interrupt, on_report):
        listener = listen_on("127.0.0.1")
        leader = f"127.0.0.1:{listener.getsockname()[1]}"
        assignment_file = self.replicas.assignment_file if spec.rollout_replicas else None
        node_config = NodeConfig(
            self.storage, self.storage, self.storage / "cache", single_host=True, assignment_file=assignment_file
        )
        launches = [
            Launch(Assignment(**given, node_rank=node, leader=leader), spec, node_config, local_rank)
            for node in range(given["nodes"])
            for local_rank in range(spec.workers.processes)
        ]
        reports = [RunReport()]

        def follow(report):
            nonlocal interrupt
            reports.append(report)
            on_report(report)
            if interrupt and (
                when(report) if callable(when) else report.stage == "Training" and report.progress.step >= when
            ):
                interrupt(ranks.pids)
                interrupt = None

        ranks = NodeRanks(launches, listener, follow, keeps_logs=self.keeps_logs)
        self.ranks = ranks
        # Rank 0 blocks when its pipe is full, so it cannot run more than a few steps past an interruption.
        fcntl.fcntl(ranks._ranks[0].messages, fcntl.F_SETPIPE_SZ, 4096)
        running = asyncio.create_task(ranks.run())
        while self.replicas and not (await asyncio.wait([running], timeout=0.1))[0]:
            if self.replicas.failure:
                # The ranks would wait for a replacement.
                ranks.abort()
                await running
                pytest.fail(self.replicas.failure)
        return Ended(await running, reports[-1])
