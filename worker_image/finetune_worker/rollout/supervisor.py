"""Runs the user's code in a child process, and sees to it that no process which that code starts outlives it."""

import ctypes
import json
import os
import select
import signal
import socket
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


def fork_supervised(close_in_parent: Callable[[], None], outlives_child: bool = False) -> None:
    """Returns in the child. The parent stays as its supervisor, and ends in the way that the child has ended.

    With `outlives_child`, what the child has started goes on without it, for as long as the supervisor's parent lives.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
    parent = os.getppid()
    die_with_parent(_CHECK_PARENT)
    adopt_orphans()
    if not (child := os.fork()):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _AWAITED)
        die_with_parent()
        return
    name_process("supervisor")
    close_in_parent()
    exit_code = _wait_for(None if outlives_child else child, parent)
    _kill_descendants()
    _exit_with(exit_code)


def fork_tethered(connection: socket.socket) -> None:
    """Returns in the child, which lives until the other end of the connection is shut.

    The parent stays as its supervisor, whatever becomes of its own parent. Its last act is to send the exit code.
    """
    adopt_orphans()
    if not (child := os.fork()):
        # A signal that the user's code sends to its own process group must reach nobody else.
        os.setsid()
        die_with_parent()
        return
    name_process("supervisor")
    if (exit_code := _wait_for_child_or_hangup(child, connection)) is None:
        os.kill(child, signal.SIGKILL)
        exit_code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    _kill_descendants()
    with suppress(OSError):
        # The child may have died in the middle of a line.
        connection.sendall(f"\n{json.dumps({'exit_code': exit_code})}\n".encode())
    os._exit(0)


def adopt_orphans() -> None:
    """Makes orphans below this process its children, even those that have left its session."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _wait_for(child: int | None, parent: int) -> int:
    with suppress(ChildProcessError):
        while signal.sigwait(_AWAITED) != KILL_ALL and os.getppid() == parent:
            if (exit_code := _reap(child)) is not None:
                return exit_code
    return -signal.SIGKILL


def _wait_for_child_or_hangup(child: int, connection: socket.socket) -> int | None:
    woken, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    events = select.poll()
    events.register(woken, select.POLLIN)
    events.register(connection, select.POLLRDHUP)
    while (exit_code := _reap(child)) is None:
        if connection.fileno() in dict(events.poll()):
            return None
        os.read(woken, 4096)
    return exit_code


def _reap(child: int | None) -> int | None:
    """Collects the children that have ended. Returns the exit code of `child`, if that is among them."""
    while (ended := os.waitpid(-1, os.WNOHANG))[0]:
        if ended[0] == child:
            return os.waitstatus_to_exitcode(ended[1])
    return None


def _kill_descendants() -> None:
    # A process may fork before it is killed, so this goes on until there is no child left to wait for.
    with suppress(ChildProcessError):
        while True:
            # This raises if nothing is left, which saves the search through all of the machine's processes.
            _reap(None)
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
