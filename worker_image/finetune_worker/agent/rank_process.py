"""One rank's process, as its node agent knows it."""

import importlib
import math
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from io import TextIOWrapper
from multiprocessing.connection import Connection
from typing import cast

from finetune_api.messages import Outcome, Straggler
from finetune_worker.agent.fork_server import FORK_SERVER
from finetune_worker.agent.fork_server import warm_up as warm_up
from finetune_worker.agent.rank_log import RankLog
from finetune_worker.common.errors import MEMORY_ADVICE
from finetune_worker.common.launch import ABORT, DRAIN, Launch

_FROZEN_SECONDS = 5


def _enter(entry: str, output: Connection | None, *arguments: object) -> None:
    if output:
        with output:
            for stream in (sys.stdout, sys.stderr):
                os.dup2(output.fileno(), stream.fileno())
        # A rank that is killed would take its buffer with it.
        cast(TextIOWrapper, sys.stdout).reconfigure(line_buffering=True)
    # The module is named as text, so that the node agent never imports torch.
    getattr(importlib.import_module("finetune_worker.trainer.rank"), entry)(*arguments)


class RankProcess:
    def __init__(self, entry: str, launch: Launch, listener: socket.socket | None, log: RankLog | None) -> None:
        """Without a `log`, the rank writes to this process's own output."""
        self.number, self.log = launch.rank, log
        self.messages, self.sender = FORK_SERVER.Pipe(duplex=False)
        self.process = FORK_SERVER.Process(
            target=_enter, args=(entry, log and log.inlet, launch, self.sender, listener)
        )
        self.activity: str | None = "starting"
        self.last_beat = self.last_pulse = time.monotonic()
        self.collectives = 0
        self.outcome: Outcome | None = None
        self.exited = False
        self.killed_at = math.inf
        self._frozen_after = min(_FROZEN_SECONDS, launch.spec.failure_policy.hang_timeout_seconds / 2)

    def signal(self, number: int) -> None:
        if self.process.pid and not self.exited:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def stalled_seconds(self, now: float) -> float:
        """A rank that waits for another has no progress to show, but its process still has to run."""
        return now - (self.last_beat if self.activity else self.last_pulse)

    def frozen_seconds(self, now: float) -> float:
        still = now - self.last_pulse
        return still if still > self._frozen_after and not self.exited else 0

    def as_straggler(self, now: float) -> Straggler:
        return Straggler(
            rank=self.number,
            activity=self.activity or "waiting for another rank",
            silent_seconds=round(now - self.last_beat, 1),
            frozen_seconds=round(self.frozen_seconds(now), 1),
            collectives=self.collectives,
        )

    def outcome_of_exit(self, kernel_has_killed: bool) -> Outcome:
        code = self.process.exitcode or 0
        if code in (-DRAIN, -ABORT):
            return Outcome(kind="Stopped")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        where = f" while {self.activity}" if self.activity else ""
        if code == -signal.SIGKILL and kernel_has_killed:
            message = f"The kernel killed rank {self.number}{where}, for lack of memory. {MEMORY_ADVICE}"
            return Outcome(kind="Failed", reason="OutOfMemory", message=message)
        hint = " If nobody killed it, the node or the container ran out of memory." * (code == -signal.SIGKILL)
        message = f"Rank {self.number} {how}{where}.{hint}"
        # NCCL aborts a rank whose peer has gone. It still counts as a failure if no other rank has a better reason.
        return Outcome(kind="PeerLost" if code == -signal.SIGABRT else "Failed", reason="Crashed", message=message)
