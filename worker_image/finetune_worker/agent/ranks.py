"""One node's ranks for one attempt: forks them, watches them, and says how they ended."""

import asyncio
import math
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from finetune_api.messages import Outcome, RunReport, Straggler
from finetune_worker.agent.log_keeper import LogKeeper
from finetune_worker.agent.oom_kills import OomKills
from finetune_worker.agent.rank_process import RankProcess
from finetune_worker.common.launch import ABORT, DRAIN, SAVE, SHOW_STACK, Heartbeat, Launch, LivenessPing, ReportUpdate
from finetune_worker.compat.fork_server import kill_fork_server

# Once one rank has ended badly, the others get this long to show whether they were the cause.
_SETTLE_SECONDS = 1.0
_POLL_SECONDS = 0.25
# A longer time between two polls means that the whole machine was paused, as a laptop or a virtual machine may be.
_STANDSTILL_SECONDS = 2.0
# A rank that is not gone this long after SIGKILL is stuck in the kernel, or the fork server has not reported its exit.
_DYING_SECONDS = 30
# A fork server may need this long to load the libraries from a slow disk, however short the hang timeout is.
_LOADING_SECONDS = 300
# The first of these that any rank ended with is the node's outcome, since it says the most about the cause.
_OUTCOME_PRIORITY = ("Invalid", "Waiting", "Failed", "PeerLost", "Stopped", "Succeeded")


class NodeRanks:
    def __init__(
        self,
        launches: list[Launch],
        listener: socket.socket | None,
        on_report: Callable[[RunReport], None],
        entry: str = "train",
        keeps_logs: bool = False,
    ) -> None:
        """`listener` is the socket for the rendezvous. It goes to rank 0, if that is here, and is then closed."""
        self._log_keeper = LogKeeper(launches) if keeps_logs else None
        logs = self._log_keeper.logs if self._log_keeper else {}
        self._ranks = [
            RankProcess(entry, launch, listener if launch.rank == 0 else None, logs.get(launch.rank))
            for launch in launches
        ]
        self._listener, self._on_report = listener, on_report
        self._policy = launches[0].spec.failure_policy
        self._report = RunReport()
        self._wake = asyncio.Event()
        self._drain_at = self._abort_at = self._kill_at = math.inf
        self._hang: Outcome | None = None
        self._straggler: Straggler | None = None
        self._oom_kills = OomKills()

    @property
    def pids(self) -> list[int]:
        return [rank.process.pid for rank in self._ranks if rank.process.pid]

    def drain(self) -> None:
        """Asks the ranks to save together and stop, within the grace period."""
        self._drain_at = -math.inf
        self._kill_within(self._policy.grace_period_seconds)

    def hand_over(self) -> None:
        """Has the ranks save and train on while this pod's replacement starts, if the job allows that, or else drain.

        A terminating pod gets no more orders, so the operator ends the handover early through the other pods.
        """
        # Only rank 0 reports the stage.
        is_idle = self._ranks[0].number == 0 and self._report.stage != "Training"
        seconds = 0 if is_idle else min(self._policy.handover_seconds, self._policy.grace_period_seconds / 2)
        self._drain_at = min(self._drain_at, time.monotonic() + seconds)
        self._kill_within(self._policy.grace_period_seconds)
        if seconds:
            for rank in self._ranks:
                rank.signal(SAVE)

    def abort(self, after: float = 0) -> None:
        """Ends a broken process group. A rank that can save alone gets the grace period, and the others end at once."""
        self._abort_at = min(self._abort_at, time.monotonic() + after)
        self._kill_within(after + self._policy.grace_period_seconds)

    async def run(self) -> Outcome:
        if self._log_keeper:
            self._log_keeper.start()
        try:
            for rank in self._ranks:
                await self._start(rank)
            if self._listener:
                self._listener.close()
            polled_at = time.monotonic()
            while running := [rank for rank in self._ranks if not rank.exited]:
                polled_at = self._discount_standstill(running, polled_at)
                self._oom_kills.has_risen_lately(time.monotonic())
                self._check_for_hang(running, time.monotonic())
                self._send_signals(running, time.monotonic())
                self._wake.clear()
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._wake.wait(), _POLL_SECONDS)
        finally:
            for rank in self._ranks:
                rank.signal(signal.SIGKILL)
        outcomes = [self._hang, *(rank.outcome for rank in self._ranks)]
        outcome = min(filter(None, outcomes), key=lambda outcome: _OUTCOME_PRIORITY.index(outcome.kind))
        if self._log_keeper:
            for rank in self._ranks:
                if rank.log and (own := self._hang or rank.outcome):
                    rank.log.note(f"Rank {rank.number} ended: {own.reason or own.kind}. {own.message}".strip())
            await self._log_keeper.finish(outcome)
        return outcome.model_copy(update={"straggler": self._straggler})

    async def _start(self, rank: RankProcess) -> None:
        # Starting blocks until the fork server has loaded the libraries.
        starting = asyncio.create_task(asyncio.to_thread(rank.process.start))
        # Counting the polls leaves out any time for which the whole machine stood still.
        for _ in range(max(self._policy.hang_timeout_seconds, _LOADING_SECONDS)):
            if (await asyncio.wait([starting], timeout=1))[0]:
                break
        else:
            kill_fork_server()
        try:
            await starting
        except (EOFError, ConnectionError):
            message = f"Rank {rank.number} was not started, because its fork server died or stood still."
            rank.exited, rank.outcome = True, Outcome(kind="Failed", reason="Crashed", message=message)
            self.abort()
            return
        finally:
            rank.sender.close()
            if rank.log:
                rank.log.start()
        rank.last_beat = rank.last_pulse = time.monotonic()
        loop = asyncio.get_running_loop()
        loop.add_reader(rank.messages, self._receive, rank)
        loop.add_reader(rank.process.sentinel, self._exited, rank)

    def _discount_standstill(self, running: list[RankProcess], polled_at: float) -> float:
        """Takes the time for which this process stood still off the ranks' silence, since they probably did too."""
        now = time.monotonic()
        if (gap := now - polled_at) > _STANDSTILL_SECONDS:
            for rank in running:
                rank.last_beat, rank.last_pulse = (min(now, each + gap) for each in (rank.last_beat, rank.last_pulse))
        return now

    def _check_for_hang(self, running: list[RankProcess], now: float) -> None:
        timeout = self._policy.hang_timeout_seconds
        if self._abort_at == math.inf and any(rank.stalled_seconds(now) > timeout for rank in running):
            straggler = self._note_straggler(running, now)
            self._hang = Outcome(kind="Failed", reason="Hang", message=straggler.accusation(timeout))
            self.abort()

    def _note_straggler(self, running: list[RankProcess], now: float) -> Straggler:
        """Finds the rank to blame, even with no hang here: another node may have timed out waiting for this one."""
        if not self._straggler:
            rank = min(running, key=lambda rank: rank.as_straggler(now).innocence)
            self._straggler = rank.as_straggler(now)
            if self._straggler.silent_seconds > self._policy.hang_timeout_seconds / 2:
                rank.signal(SHOW_STACK)
        return self._straggler

    def _send_signals(self, running: list[RankProcess], now: float) -> None:
        """Sends the signals again at every poll, because a rank that has only just been forked ignores some."""
        aborting = now >= self._abort_at
        if aborting:
            self._note_straggler(running, now)
        for rank in running:
            if now >= self._kill_at or (aborting and rank.frozen_seconds(now)):
                rank.outcome = rank.outcome or Outcome(kind="Stopped")
                rank.signal(signal.SIGKILL)
                rank.killed_at = min(rank.killed_at, now)
                if now - rank.killed_at > _DYING_SECONDS:
                    kill_fork_server()
            elif aborting or now >= self._drain_at:
                rank.signal(ABORT if aborting else DRAIN)

    def _receive(self, rank: RankProcess) -> None:
        try:
            while rank.messages.poll():
                message, rank.last_pulse = rank.messages.recv(), time.monotonic()
                match message:
                    case Heartbeat(activity):
                        rank.activity, rank.last_beat = activity, rank.last_pulse
                    case LivenessPing(collectives):
                        rank.collectives = collectives
                    case ReportUpdate(fields):
                        self._report = self._report.model_copy(update=fields)
                        self._on_report(self._report)
                    case Outcome():
                        rank.outcome = message
        except (EOFError, OSError):
            asyncio.get_running_loop().remove_reader(rank.messages)

    def _exited(self, rank: RankProcess) -> None:
        loop = asyncio.get_running_loop()
        loop.remove_reader(rank.process.sentinel)
        self._receive(rank)
        loop.remove_reader(rank.messages)
        rank.messages.close()
        rank.exited = True
        # Only a rank that stopped by itself has saved. One that the signal killed leaves its peers waiting.
        orderly = rank.outcome is not None and rank.outcome.kind in ("Stopped", "Succeeded")
        rank.outcome = rank.outcome or rank.outcome_of_exit(self._oom_kills.has_risen_lately(time.monotonic()))
        if rank.outcome.kind == "Invalid":
            self._kill_within(_SETTLE_SECONDS)
        elif not orderly:
            self.abort(after=_SETTLE_SECONDS)
        self._wake.set()

    def _kill_within(self, seconds: float) -> None:
        self._kill_at = min(self._kill_at, time.monotonic() + seconds)
        self._wake.set()
