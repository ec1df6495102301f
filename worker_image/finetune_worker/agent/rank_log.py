"""Collects what one rank and its children print, as lines that are fit to be stored."""

import asyncio
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from finetune_api.terminal import printable
from finetune_worker.run import logs

# A pipe holds this much, so one read takes all that a rank has left in it.
_READ_BYTES = 2**16
_LONGEST_LINE = 2**13


class RankLog:
    def __init__(self, rank: int, redact: Callable[[str], str]) -> None:
        self.rank, self._redact = rank, redact
        self._outlet, self.inlet = multiprocessing.Pipe(duplex=False)
        self._unfinished_line = b""
        self._lock = threading.Lock()
        self._parts, self._newest = {0: bytearray()}, 0

    def start(self) -> None:
        """Begins to read. Call it once the rank has its copy of `inlet`."""
        self.inlet.close()
        os.set_blocking(self._outlet.fileno(), False)
        asyncio.get_running_loop().add_reader(self._outlet, self._read)

    def note(self, message: str) -> None:
        """Adds a line of the node agent's own, after all that the rank has printed."""
        if self.inlet.closed and not self._outlet.closed:
            self._read()
        self._add(b"\n" if self._unfinished_line else b"")
        self._add(f"{time.strftime('%H:%M:%S')} agent INFO {message}\n".encode(errors="backslashreplace"))

    def parts(self, stored: dict[int, int]) -> dict[int, bytes | None]:
        """Returns the parts that are kept, by number. One that has the length given in `stored` is None."""
        with self._lock:
            return {n: bytes(part) if len(part) != stored.get(n, 0) else None for n, part in self._parts.items()}

    def _read(self) -> None:
        try:
            output = os.read(self._outlet.fileno(), _READ_BYTES)
        except BlockingIOError:
            return
        if not output:
            asyncio.get_running_loop().remove_reader(self._outlet)
            self._outlet.close()
        # The pod's log, or the terminal of `finetune run`, gets the output as it is.
        with suppress(OSError):
            sys.stderr.buffer.write(output)
            sys.stderr.flush()
        self._add(output)

    def _add(self, output: bytes) -> None:
        # A secret may arrive in pieces, so only whole lines are redacted. A line is cut only afterwards.
        lines = (self._unfinished_line + output).replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        whole, newline, rest = lines.rpartition(b"\n")
        self._unfinished_line = rest[: 2 * _LONGEST_LINE]
        text = printable(self._redact((whole + newline).decode(errors="backslashreplace")))
        with self._lock:
            for line in text.split("\n")[:-1]:
                self._append(f"{line[:_LONGEST_LINE]}{' [cut]' * (len(line) > _LONGEST_LINE)}\n".encode())

    def _append(self, line: bytes) -> None:
        if len(self._parts[self._newest]) + len(line) > logs.PART_BYTES:
            self._newest += 1
            self._parts = {n: part for n, part in self._parts.items() if logs.is_kept(n, self._newest)}
            self._parts[self._newest] = bytearray()
        self._parts[self._newest] += line
