"""Ends multiprocessing's fork server, which has no public way to be stopped."""

import multiprocessing.forkserver
import os
import signal
from contextlib import suppress


def kill_fork_server() -> None:
    """Kills the fork server. Whatever waits for it or for its children wakes, and the next fork starts another."""
    if pid := multiprocessing.forkserver._forkserver._forkserver_pid:  # type: ignore[attr-defined]
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
