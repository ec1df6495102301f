"""Runs the user's code in a child process, and sees to it that no process which that code starts outlives it."""

import ctypes
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

import psutil

from finetune_worker.common.processes import die_with_parent, name_process

# On this signal the supervisor kills everything below it.
KILL_ALL = signal.SIGHUP
# The kernel sends this one when the supervisor's parent dies. No other signal would wake a supervisor that is frozen.
_CHECK_PARENT = signal.SIGCONT
_PR_SET_CHILD_SUBREAPER = 36
_AWAITED = {KILL_ALL, _CHECK_PARENT, signal.SIGCHLD}


def fork_supervised(close_in_parent: Callable[[], None]) -> None:
    """Returns in the child. The parent stays as its supervisor, and ends in the way that the child has ended."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    parent = os.getppid()
    die_with_parent(_CHECK_PARENT)
    # Orphans then become this process's children, even those that have left its session.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        die_with_parent()
        return
    name_process("supervisor")
    close_in_parent()
    exit_code = _wait_for(child, parent)
    _kill_descendants()
    _exit_with(exit_code)


def _wait_for(child: int, parent: int) -> int:
    while signal.sigwait(_AWAITED) != KILL_ALL and os.getppid() == parent:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == child:
                return os.waitstatus_to_exitcode(ended[1])
    return -signal.SIGKILL


def _kill_descendants() -> None:
    # A process may fork before it is killed, so this goes on until there is no child left to wait for.
    with suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with suppress(psutil.Error):
                    process.kill()
            os.wait()


def _exit_with(exit_code: int) -> NoReturn:
    if exit_code < 0:
        if -exit_code != signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)
