"""Runs a generator function in the child process, and hands over what it yields."""

import os
import pickle
import resource
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import Any, Self, TypeVar, cast

Item = TypeVar("Item")

# A file may take this much memory, and a multiple of its own size more, so that a large file can have large parts.
BASE_MEMORY, MEMORY_PER_BYTE = 384 * 2**20, 20
# Arrow's own allocator and OpenBLAS's threads reserve address space that they never use, which the limit would count.
_ENVIRONMENT = {"ARROW_DEFAULT_MEMORY_POOL": "system", "OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}


class OverLimit(Exception):
    """Decoding the file needs more memory than a file of its size may take."""


class Undecodable(Exception):
    """The library refused the file. The message is the name of its error, whose text may quote the file."""


def memory_for(file_size: int) -> int:
    return BASE_MEMORY + MEMORY_PER_BYTE * file_size


class Decoder:
    """The child process. It starts when it is first needed, and serves one file after another."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()

    def run(self, memory: int, function: Callable[..., Iterator[Item]], *arguments: object) -> Iterator[Item]:
        process, kind, value = self._process or self._start(), "item", cast(Any, None)
        assert process.stdin
        assert process.stdout
        try:
            pickle.dump((memory, function, arguments), process.stdin)
            process.stdin.flush()
            while True:
                kind, value = pickle.load(process.stdout)
                if kind == "end":
                    return
                if kind == "error":
                    raise value
                yield value
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise _cause_of_exit(process.wait()) from None
        finally:
            # A child that is still sending cannot take another request, and one that was at its limit keeps the memory.
            if kind == "item" or isinstance(value, OverLimit):
                self._stop()

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # A library that panics prints a part of the file.
            stderr=subprocess.DEVNULL,
            env=os.environ | _ENVIRONMENT,
            # A signal that asks the job to stop must not look like a damaged file. The child ends with its pipes.
            start_new_session=True,
        )
        return self._process

    def _stop(self) -> None:
        if process := self._process:
            self._process = None
            with suppress(BrokenPipeError), process:
                process.kill()


def _cause_of_exit(code: int) -> Exception:
    # Rust and C++ abort when they are refused memory.
    if code == -signal.SIGABRT:
        return OverLimit()
    if code in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGFPE, -signal.SIGILL):
        return Undecodable(signal.Signals(-code).name)
    return RuntimeError(f"The process that decodes Parquet files and workbooks ended with code {code}.")


def serve() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    requests = cast(BufferedReader, sys.stdin.buffer)
    while requests.peek(1):
        # Loading the function imports its library, which does not count towards the limit.
        memory, function, arguments = pickle.load(requests)
        limits = resource.getrlimit(resource.RLIMIT_AS)
        # A laptop that only submits jobs may not run Linux, and then has no limit.
        if sys.platform == "linux":
            in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            allowed = min(limit for limit in (in_use + memory, *limits) if limit != resource.RLIM_INFINITY)
            resource.setrlimit(resource.RLIMIT_AS, (allowed, limits[1]))
        error = _send_items(function(*arguments))
        resource.setrlimit(resource.RLIMIT_AS, limits)
        _send("error" if error else "end", error)


def _send_items(items: Iterator[Any]) -> Exception | None:
    try:
        for item in items:
            _send("item", item)
    except MemoryError:
        return OverLimit()
    except BaseException as error:  # A panic in Rust is no Exception.
        if isinstance(error, OSError) and error.errno:
            return OSError(error.errno, error.strerror)
        return Undecodable(type(error).__name__)
    return None


def _send(kind: str, value: object) -> None:
    sys.stdout.buffer.write(pickle.dumps((kind, value)))
    sys.stdout.buffer.flush()
