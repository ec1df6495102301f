"""Serves a pod's storage on the standard streams of a process that the client has started there with `exec`."""

import functools
import os
import signal
import subprocess
import sys
from contextlib import suppress

from finetune_client.transfer.files import FilesError, files_at
from finetune_client.transfer.wire import GREETING, Disconnected, Wire

# A connection may die without a word, and the process must not then stay in a worker's pod for ever.
_IDLE_SECONDS = 600
_HEARTBEAT_SECONDS = 10
_files_at = functools.cache(files_at)


def serve(owns_pod: bool) -> None:
    def write(data: bytes) -> None:
        signal.alarm(_IDLE_SECONDS)
        sys.stdout.buffer.write(data)
        sys.stdout.buffer.flush()

    def read(length: int) -> bytes:
        signal.alarm(_IDLE_SECONDS)
        return sys.stdin.buffer.read(length)

    def hang_up(*_: object) -> None:
        raise Disconnected

    for number in (signal.SIGALRM, signal.SIGTERM):
        signal.signal(number, hang_up)
    wire = Wire(read, write)
    with suppress(Disconnected, BrokenPipeError):
        write(GREETING)
        while True:
            request = wire.receive()
            try:
                _answer(wire, **request)
            except (FilesError, FileNotFoundError) as error:
                wire.send_error(error)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if owns_pod:
        # The pod ends with its first process, and is then removed even if the client has been killed.
        os.kill(1, signal.SIGTERM)


def _answer(wire: Wire, operation: str, location: str, arguments: list) -> None:
    match operation:
        case "run":
            wire.send(result=_run(wire, arguments))
        case "read":
            wire.send_blocks(_files_at(location).read(*arguments))
        case "write":
            (name, size), blocks = arguments, wire.receive_blocks()
            try:
                _files_at(location).write(name, blocks, size)
            finally:
                # The client listens only when it has sent everything.
                for _ in blocks:
                    pass
            wire.send(result=None)
        case _:
            wire.send(result=getattr(_files_at(location), operation)(*arguments))


def _run(wire: Wire, arguments: list[str]) -> tuple[int, str]:
    """Runs Python, and returns its exit code and output. The heartbeats keep proxies from closing the connection."""
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as child:
        try:
            while True:
                with suppress(subprocess.TimeoutExpired):
                    output = child.communicate(timeout=_HEARTBEAT_SECONDS)[0]
                    return child.returncode, output.decode(errors="replace")
                wire.send()
        finally:
            child.kill()
