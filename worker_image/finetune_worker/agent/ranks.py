"""One node's ranks for one attempt: forks them, watches them, and says how they ended."""

import asyncio
import importlib
import multiprocessing
import multiprocessing.forkserver
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection

from finetune_api.messages import Outcome, RunReport
from finetune_worker.launch import Beat, Launch

_FORKS = multiprocessing.get_context("forkserver")
# Once one rank has ended badly, the others get this long to show whether they were the cause.
_SETTLE_SECONDS = 1.0
# The most telling first.
_BLAME = ("Invalid", "Waiting", "Failed", "PeerLost", "Stopped", "Succeeded")


def warm_up(*more_modules: str) -> None:
    """Starts the process that ranks are forked from. Call from the main thread, whose death ends that process."""
    _FORKS.set_forkserver_preload(["finetune_worker.warm", __name__, *more_modules])
    multiprocessing.forkserver.ensure_running()


def _enter(entry: str, *arguments: object) -> None:
    # By name, so that the agent need not import what the ranks run.
    getattr(importlib.import_module("finetune_worker.rank"), entry)(*arguments)


class _Rank:
    def __init__(self, entry: str, launch: Launch, listener: socket.socket | None) -> None:
        self.number = launch.rank
        self.messages, self.sender = _FORKS.Pipe(duplex=False)
        self.process = _FORKS.Process(target=_enter, args=(entry, launch, self.sender, listener))
        self.activity: str | None = "starting"
        self.last_beat = time.monotonic()
        self.outcome: Outcome | None = None
        self.exited = False

    def signal(self, number: int) -> None:
        if self.process.pid and not self.exited:
            with suppress(ProcessLookupError):
                os.kill(self.process.pid, number)

    def outcome_of_exit(self) -> Outcome:
        code = self.process.exitcode or 0
        if code == -signal.SIGTERM:
            return Outcome(kind="Stopped")
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
        hint = " If nobody killed it, the node or the container ran out of memory." * (code == -signal.SIGKILL)
        where = f" {self.activity}" if self.activity else ""
        message = f"Rank {self.number} {how}{where}.{hint}"
        # NCCL aborts a rank whose peer has gone. It still counts as a failure if no other rank has a better reason.
        return Outcome(kind="PeerLost" if code == -signal.SIGABRT else "Failed", reason="Crashed", message=message)


class Ranks:
    def __init__(
        self,
        launches: list[Launch],
        listener: socket.socket | None,
        on_report: Callable[[RunReport], None],
        entry: str = "train",
    ) -> None:
        """`listener` is where the group meets. It goes to rank 0, if that is on this node, and is closed here."""
        self._ranks = [_Rank(entry, launch, listener if launch.rank == 0 else None) for launch in launches]
        self._listener, self._on_report = listener, on_report
        self._policy = launches[0].spec.failure_policy
        self._wake = asyncio.Event()
        self._stopping = False
        self._kill_at = float("inf")
        self._hang: Outcome | None = None

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks if rank.process.pid]

    def drain(self) -> None:
        """Asks the ranks to save and stop, within the grace period."""
        self._stopping = True
        self._kill_within(self._policy.grace_period_seconds)

    def abort(self) -> None:
        self._kill_within(0)

    async def run(self) -> Outcome:
        try:
            for rank in self._ranks:
                await self._start(rank)
            if self._listener:
                self._listener.close()
            while not all(rank.exited for rank in self._ranks):
                await self._watch()
        finally:
            for rank in self._ranks:
                rank.signal(signal.SIGKILL)
        outcomes = [self._hang, *(rank.outcome for rank in self._ranks)]
        return min(filter(None, outcomes), key=lambda outcome: _BLAME.index(outcome.kind))

    async def _start(self, rank: _Rank) -> None:
        # Blocks until the libraries are loaded.
        await asyncio.to_thread(rank.process.start)
        rank.sender.close()
        rank.last_beat = time.monotonic()
        loop = asyncio.get_running_loop()
        loop.add_reader(rank.messages, self._receive, rank)
        loop.add_reader(rank.process.sentinel, self._exited, rank)

    async def _watch(self) -> None:
        now = time.monotonic()
        running = [rank for rank in self._ranks if not rank.exited]
        silent = min((rank for rank in running if rank.activity), key=lambda rank: rank.last_beat, default=None)
        if silent and now - silent.last_beat > self._policy.hang_timeout_seconds and not self._hang:
            message = (
                f"Rank {silent.number} made no progress for {self._policy.hang_timeout_seconds} s {silent.activity}. "
                "If the work is merely slow, raise failurePolicy.hangTimeoutSeconds."
            )
            self._hang = Outcome(kind="Failed", reason="Hang", message=message)
            self._kill_at = now
        if now >= self._kill_at:
            for rank in running:
                rank.outcome = rank.outcome or Outcome(kind="Stopped")
                rank.signal(signal.SIGKILL)
        elif self._stopping:
            # Each time round, because a rank that has only just been forked still ignores it.
            for rank in running:
                rank.signal(signal.SIGTERM)
        self._wake.clear()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), 0.25)

    def _receive(self, rank: _Rank) -> None:
        messages: Connection = rank.messages
        try:
            while messages.poll():
                match messages.recv():
                    case Beat(activity):
                        rank.activity, rank.last_beat = activity and f"while {activity}", time.monotonic()
                    case RunReport() as report:
                        self._on_report(report)
                    case Outcome() as outcome:
                        rank.outcome = outcome
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(messages)

    def _exited(self, rank: _Rank) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(rank.process.sentinel)
        self._receive(rank)
        loop.remove_reader(rank.messages)
        rank.messages.close()
        rank.exited = True
        # Only a rank that stopped by itself has saved. One that the signal killed leaves its peers waiting.
        orderly = rank.outcome is not None and rank.outcome.kind in ("Stopped", "Succeeded")
        rank.outcome = rank.outcome or rank.outcome_of_exit()
        if not orderly:
            self._kill_within(_SETTLE_SECONDS)
        self._wake.set()

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self._wake.set()
