"""Saves the last finished step when the loop cannot: its step is too long for the notice, or a peer has gone.

This runs in threads beside the loop, which may be stuck in a collective. Under every engine, forward and backward
passes leave the weights and the moments alone, so those can be saved while a step's micro-batches are running.
"""

import logging
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import torch
import torch.distributed as dist

from finetune_worker.common.errors import CompiledCodeFailed, JobError
from finetune_worker.common.launch import ABORT, DRAIN, SAVE
from finetune_worker.distributed.group import lost_a_peer
from finetune_worker.trainer.loop import Loop

log = logging.getLogger(__name__)

# Ends the process from any thread: as stopped if given None, and otherwise as failed with that error.
Exit = Callable[[Exception | None], NoReturn]

# A step gets this long to finish after a stop request. The notice may be far shorter than the grace period.
_STEP_DEADLINE_SECONDS = 5
_STEP_SHARE_OF_GRACE = 0.25
# An update that takes longer is waiting for a peer that has gone.
_UPDATE_SECONDS = 5


class EmergencyCheckpoint:
    def __init__(self, loop: Loop, exit_rank: Exit) -> None:
        self._loop, self._exit_rank = loop, exit_rank
        self._group = loop.group
        self._saving_alone = threading.Lock()
        self._abandoned = self._loop_has_ended = False

    def run_loop(self) -> bool:
        """Runs the loop under this protection, and returns what `Loop.run` does. Call it from the main thread."""
        self._start_listening()
        try:
            with self._loop.compilation.guard():
                return self._loop.run()
        except Exception as error:
            if lost_a_peer(error) or isinstance(error, CompiledCodeFailed):
                self._save_alone_and_exit(error)
            raise
        finally:
            self._loop_has_ended = True

    def _start_listening(self) -> None:
        # A Python handler would wait for the main thread, so the signals' numbers are read from a pipe.
        numbers, inlet = os.pipe()
        os.set_blocking(inlet, False)
        signal.set_wakeup_fd(inlet, warn_on_full_buffer=False)
        for number in (DRAIN, ABORT, SAVE):
            signal.signal(number, lambda *_: None)
        self._in_thread(lambda: self._handle_signals(numbers))
        self._in_thread(self._abandon_on_alarm)

    def _in_thread(self, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                work()
            except Exception as error:
                if not lost_a_peer(error):
                    self._exit_rank(error)
                # Once the loop has ended, a lost peer is only one that has finished.
                if not self._loop_has_ended:
                    self._save_alone_and_exit(error)

        threading.Thread(target=guarded, daemon=True).start()

    def _handle_signals(self, numbers: int) -> None:
        while True:
            number = os.read(numbers, 1)[0]
            if number == ABORT:
                self._save_alone_and_exit(None)
            elif number == SAVE:
                self._loop.save_requested.set()
            elif number == DRAIN and not self._loop.stop_requested.is_set():
                self._loop.stop_requested.set()
                self._in_thread(self._abandon_step_if_late)

    def _abandon_step_if_late(self) -> None:
        grace = self._loop.spec.failure_policy.grace_period_seconds
        threading.Event().wait(min(_STEP_DEADLINE_SECONDS, grace * _STEP_SHARE_OF_GRACE))
        # This fails if rank 0 has finished or died, which the loop finds out by itself.
        with suppress(dist.DistError):
            self._group.signal_emergency()

    def _abandon_on_alarm(self) -> None:
        try:
            self._group.wait_for_emergency()
        except dist.DistError:
            return
        barrier = self._loop.barrier
        # If one rank has begun an update, all have run that step's micro-batches, so the others can follow it.
        step = max(self._group.control.all_gather(barrier.close()))
        barrier.run_past(step)
        self._abandoned = True
        log.info("Step %d would take too long, so it is abandoned.", step + 1)
        self._loop.save_last_step()
        self._exit_rank(None)

    def _save_alone_and_exit(self, error: Exception | None) -> NoReturn:
        # The lock is never released, because the first thread to get here ends the process.
        self._saving_alone.acquire()
        loop, saved = self._loop, False
        loop.barrier.close()
        try:
            saved = loop.barrier.is_consistent_within(_UPDATE_SECONDS) and loop.checkpointer.save_alone(
                loop.saved_state()
            )
        except (JobError, OSError, torch.AcceleratorError) as problem:
            log.warning("The last step was not saved. %s", problem)
        # After an abandoned step, the peers that have saved leave the loop in the middle of a collective.
        self._exit_rank(None if saved and self._abandoned else error)
