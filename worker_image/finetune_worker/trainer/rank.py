"""The entry points of the processes that the node agent forks: a rank, and one that downloads the model beforehand."""

import faulthandler
import logging
import math
import os
import re
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from finetune_api.messages import MAX_MESSAGE_LENGTH, Outcome
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import MEMORY_ADVICE, JobError, first_line
from finetune_worker.common.launch import (
    DRAIN,
    LIVENESS_PING_SECONDS,
    SHOW_STACK,
    Heartbeat,
    Launch,
    LivenessPing,
    ReportUpdate,
    configure_logging,
)
from finetune_worker.common.processes import die_with_parent, name_process
from finetune_worker.compat.process_groups import collectives_begun
from finetune_worker.distributed.group import Group, lost_a_peer
from finetune_worker.models import scoring_models
from finetune_worker.models.download_size import download_bytes
from finetune_worker.models.files import locate
from finetune_worker.run import identity
from finetune_worker.storage import paths
from finetune_worker.trainer.attempt import run_attempt
from finetune_worker.trainer.recorder import progress_log

log = logging.getLogger(__name__)

# These come from torch's CPU allocator, the system, C++, CUDA's libraries, and Python when a thread gets no stack.
_NO_MEMORY = re.compile(
    "can't allocate memory|Cannot allocate memory|bad_alloc|out of memory|_STATUS_ALLOC_FAILED|can't start new thread"
)


class _AgentLink:
    """The pipe from a rank to its node agent. Any thread may use it."""

    def __init__(self, connection: Connection, rank: int) -> None:
        self._connection, self._rank = connection, rank
        self._lock = threading.RLock()

    def send(self, message: Heartbeat | LivenessPing | ReportUpdate | Outcome) -> None:
        with self._lock:
            self._connection.send(message)

    def announce(self, **fields: Any) -> None:
        self.send(ReportUpdate(fields))

    def pulse(self) -> NoReturn:
        collectives = 0
        while True:
            # A group that is only half made has no count yet.
            with suppress(RuntimeError):
                collectives = collectives_begun()
            self.send(LivenessPing(collectives))
            time.sleep(LIVENESS_PING_SECONDS)

    def exit(self, cause: Outcome | Exception | None) -> NoReturn:
        outcome = _outcome_of(cause, self._rank) if isinstance(cause, Exception) else cause
        with self._lock:
            self.send(outcome or Outcome(kind="Stopped"))
            sys.stdout.flush()
            sys.stderr.flush()
            # Tearing down a process group can hang when a peer has gone.
            os._exit(0 if outcome and outcome.kind == "Succeeded" else 1)


def train(launch: Launch, connection: Connection, listener: socket.socket | None) -> NoReturn:
    link = _enter(launch, connection, f"rank-{launch.rank}")
    try:
        heartbeat.begin("waiting for the other ranks to join")
        group = Group(launch, listener)
        store = paths.run_folder(launch, on_wait=lambda cause: link.announce(waiting=cause))
        finished = run_attempt(launch, group, store, link.announce, link.exit)
    except Exception as error:
        link.exit(error)
    link.exit(Outcome(kind="Succeeded") if finished else None)


def prepare(launch: Launch, connection: Connection, listener: None) -> NoReturn:
    link = _enter(launch, connection, "prepare")
    # The attempt will meet the same problem, and report it.
    with suppress(JobError):
        recorded, inputs = identity.read(paths.run_folder(launch)), paths.Inputs.of(launch)
        models = launch.spec.model, *launch.spec.scoring_models.values()
        if not launch.node_config.single_host and (size := sum(download_bytes(each, inputs) for each in models)):
            link.announce(download_mebibytes=math.ceil(size / 2**20))
        locate(launch.spec.model, inputs, recorded.pins_for(launch.spec) if recorded else None)
        scoring_models.locate_all(launch.spec, inputs, recorded)
    link.exit(Outcome(kind="Succeeded"))


def _enter(launch: Launch, connection: Connection, name: str) -> _AgentLink:
    die_with_parent()
    signal.signal(DRAIN, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    faulthandler.enable()
    faulthandler.register(SHOW_STACK)
    name_process(name)
    configure_logging(name, logging.INFO if launch.rank == 0 else logging.WARNING)
    progress_log.disabled = launch.node_config.single_host
    link = _AgentLink(connection, launch.rank)
    heartbeat.listen(lambda activity: link.send(Heartbeat(activity)))
    threading.Thread(target=link.pulse, daemon=True).start()
    return link


def _outcome_of(error: Exception, rank: int) -> Outcome:
    if isinstance(error, JobError):
        return error.outcome()
    if lost_a_peer(error):
        message = f"Rank {rank} lost its connection to another rank: {first_line(error)}"
        return Outcome(kind="PeerLost", reason="ConnectionLost", message=message)
    log.error("Rank %d failed.", rank, exc_info=error)
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or _NO_MEMORY.search(str(error)):
        message = f"Rank {rank} ran out of memory. {MEMORY_ADVICE} {first_line(error)}"
        return Outcome(kind="Failed", reason="OutOfMemory", message=message)
    where = next(reversed(getattr(error, "__notes__", [])), "")
    message = f"Rank {rank} raised {type(error).__name__}: {first_line(error).rstrip('.')}. {where}".strip()
    return Outcome(kind="Failed", reason="Crashed", message=message[:MAX_MESSAGE_LENGTH])
