"""Runs attempts of the real worker, whose ranks are forked and watched by the node agent's own code."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from finetune_api.how import FailurePolicy
from finetune_api.messages import Assignment, Outcome, RunReport
from finetune_api.spec import Spec
from finetune_worker.agent.ranks import NodeRanks
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.common.sockets import listen_on
from finetune_worker.doctor.curves import StepResult
from finetune_worker.doctor.processes import EXIT_SECONDS, FORK_SERVER, call, receive
from finetune_worker.doctor.results import CheckFailed
from finetune_worker.run import metrics

JOB_NAME = "doctor"
_LOOPBACK = "127.0.0.1"


@contextmanager
def rendezvous(spec: Spec, storage: Path, attempt: int = 1) -> Iterator[tuple[list[Launch], socket.socket]]:
    """Yields a launch for each rank, and the socket for their rendezvous."""
    storage.mkdir(exist_ok=True)
    node_config = NodeConfig(storage, storage, storage / "cache", single_host=True)
    with listen_on(_LOOPBACK) as listener:
        leader = f"{_LOOPBACK}:{listener.getsockname()[1]}"
        assignment = Assignment(order="run", job_name=JOB_NAME, job_uid=storage.name, attempt=attempt, leader=leader)
        yield [Launch(assignment, spec, node_config, rank) for rank in range(spec.workers.processes)], listener


def steps_in(storage: Path) -> list[StepResult]:
    # A kill can cut the last line short.
    lines = (storage / JOB_NAME / metrics.FILE).read_bytes().split(b"\n")[:-1]
    records = map(metrics.StepRecord.model_validate_json, lines)
    return [StepResult(record.step, record.loss, record.grad_norm, record.tokens, record.time) for record in records]


async def finish(spec: Spec, storage: Path, seconds: float, attempt: int = 1) -> RunReport:
    """Runs the job to its end, and returns rank 0's last report. `seconds` is the time that the check has."""
    reports = [RunReport()]
    with rendezvous(_with_hang_timeout(spec, seconds), storage, attempt) as (launches, listener):
        ranks = NodeRanks(launches, listener, reports.append)
        running = asyncio.create_task(ranks.run())
        try:
            outcome = await asyncio.shield(running)
        finally:
            await _end(ranks, running)
    if outcome.kind != "Succeeded":
        raise _failure(outcome)
    return reports[-1]


async def measure(spec: Spec, storage: Path, seconds: float, steps: int, device: str) -> tuple[int, RunReport]:
    """Returns the highest peak memory of any rank after this many steps, and rank 0's report.

    The ranks are killed then, so nothing is saved.
    """
    reached = asyncio.get_running_loop().create_future()

    def on_report(report: RunReport) -> None:
        if report.progress and report.progress.step >= steps and not reached.done():
            reached.set_result(report)

    with rendezvous(_with_hang_timeout(spec, seconds), storage) as (launches, listener):
        ranks = _MeasuredRanks(launches, listener, on_report)
        running = asyncio.create_task(ranks.run())
        try:
            await asyncio.wait([running, reached], return_when=asyncio.FIRST_COMPLETED)
            if running.done():
                raise _failure(running.result())
            return await ranks.peak_memory(device), reached.result()
        finally:
            await _end(ranks, running)


class _MeasuredRanks(NodeRanks):
    """Ranks that report their peak memory. Only a rank itself can ask torch for it, so each gets a thread that does."""

    def __init__(self, launches: list[Launch], listener: socket.socket, on_report: Callable[[RunReport], None]) -> None:
        super().__init__(launches, listener, on_report)
        self._pipes: list[Connection] = []
        for rank, launch in zip(self._ranks, launches, strict=True):
            ours, theirs = FORK_SERVER.Pipe()
            self._pipes.append(ours)
            arguments = theirs, launch, rank.sender, None if launch.rank else listener
            rank.process = FORK_SERVER.Process(target=call, args=("memory.train_and_report_peak", *arguments))

    async def peak_memory(self, device: str) -> int:
        for pipe in self._pipes:
            pipe.send(device)
        return max([await receive(pipe) for pipe in self._pipes])


def _with_hang_timeout(spec: Spec, seconds: float) -> Spec:
    """Shortens the hang timeout, so that the node agent can show a hung rank's stack within the check's time."""
    policy = FailurePolicy.model_validate({"hangTimeoutSeconds": max(1, round(seconds * 0.6)), "gracePeriodSeconds": 1})
    return spec.model_copy(update={"failure_policy": policy})


async def _end(ranks: NodeRanks, running: asyncio.Task[Outcome]) -> None:
    ranks.abort()
    await asyncio.wait([running], timeout=EXIT_SECONDS)


def _failure(outcome: Outcome) -> CheckFailed:
    # The traceback's file is removed with the doctor's folder, and the check's log has the traceback too.
    message = outcome.message.partition(" The traceback is in ")[0]
    message = message.replace("failurePolicy.hangTimeoutSeconds", "--time-limit")
    return CheckFailed(f"{outcome.reason or outcome.kind}: {message}")
