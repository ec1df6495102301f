"""The processes that an agent forks: a rank, and the one that fetches the model beforehand."""

import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from finetune_api.messages import MAX_MESSAGE_LENGTH, Outcome, RunReport
from finetune_worker import heartbeat
from finetune_worker.attempt import Attempt
from finetune_worker.errors import JobError, first_line
from finetune_worker.group import Group, lost_a_peer
from finetune_worker.launch import Beat, Launch, die_with_parent, log_as, name_process
from finetune_worker.model.files import locate
from finetune_worker.recorder import progress_log
from finetune_worker.run_folder import identity
from finetune_worker.run_folder.store import Store

log = logging.getLogger(__name__)


class _Link:
    """To the agent. The saving thread uses it too."""

    def __init__(self, connection: Connection, leads: bool) -> None:
        self._connection, self._leads = connection, leads
        self._lock = threading.RLock()
        self._report = RunReport()

    def send(self, message: Beat | RunReport | Outcome) -> None:
        with self._lock:
            self._connection.send(message)

    def announce(self, **fields: Any) -> None:
        if self._leads:
            with self._lock:
                self._report = self._report.model_copy(update=fields)
                self.send(self._report)


def train(launch: Launch, connection: Connection, listener: socket.socket | None) -> NoReturn:
    link = _enter(launch, connection, f"rank-{launch.rank}")
    try:
        heartbeat.begin("waiting for the other ranks to join")
        finished = Attempt(launch, Group(launch, listener), _store(launch), link.announce).run()
        outcome = Outcome(kind="Succeeded" if finished else "Stopped")
    except Exception as error:
        outcome = _outcome_of(error, launch.rank)
    _leave(link, outcome)


def prepare(launch: Launch, connection: Connection, listener: None) -> NoReturn:
    link = _enter(launch, connection, "prepare")
    # The attempt will meet the same problem, and report it.
    with suppress(JobError):
        recorded = identity.read(_store(launch))
        locate(launch.spec.model, launch.site.inputs, recorded.commit_for(launch.spec) if recorded else None)
    _leave(link, Outcome(kind="Succeeded"))


def _store(launch: Launch) -> Store:
    return Store(launch.site.storage / launch.assignment.job_name)


def _enter(launch: Launch, connection: Connection, name: str) -> _Link:
    die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    name_process(name)
    log_as(name, logging.INFO if launch.rank == 0 else logging.WARNING)
    progress_log.disabled = launch.site.single_host
    link = _Link(connection, leads=launch.rank == 0)
    heartbeat.listen(lambda activity: link.send(Beat(activity)))
    return link


def _leave(link: _Link, outcome: Outcome) -> NoReturn:
    link.send(outcome)
    sys.stdout.flush()
    sys.stderr.flush()
    # Tearing down a process group can hang when a peer has gone.
    os._exit(0 if outcome.kind == "Succeeded" else 1)


def _outcome_of(error: Exception, rank: int) -> Outcome:
    if isinstance(error, JobError):
        return error.outcome()
    if lost_a_peer(error):
        message = f"Rank {rank} lost its connection to another rank: {first_line(error)}"
        return Outcome(kind="PeerLost", reason="ConnectionLost", message=message)
    log.error("Rank %d failed.", rank, exc_info=error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        message = (
            f"Rank {rank} ran out of memory. Lower strategy.microBatchTokens, set strategy.activationCheckpointing: "
            f"full, or shard the model with strategy.type: fsdp. {first_line(error)}"
        )
        return Outcome(kind="Failed", reason="OutOfMemory", message=message)
    message = f"Rank {rank} raised {type(error).__name__}: {first_line(error)}"
    return Outcome(kind="Failed", reason="Crashed", message=message[:MAX_MESSAGE_LENGTH])
