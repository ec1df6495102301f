"""Tells the node agent that this rank is making progress. Silence for hangTimeoutSeconds counts as a hang."""

import math
import resource
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

_MIN_INTERVAL_SECONDS = 0.2

# The listener gets the rank's activity, or None while it waits for another rank that is itself being watched.
_listener: Callable[[str | None], None] | None = None
_activity: str | None = "starting"
_last_beat = -math.inf


def listen(listener: Callable[[str | None], None]) -> None:
    global _listener
    _listener = listener


def beat() -> None:
    if time.monotonic() - _last_beat >= _MIN_INTERVAL_SECONDS:
        begin(_activity)


def begin(activity: str | None) -> None:
    global _activity, _last_beat
    _activity, _last_beat = activity, time.monotonic()
    if _listener:
        _listener(activity)


@contextmanager
def during(activity: str | None) -> Iterator[None]:
    before = _activity
    begin(activity)
    try:
        yield
    finally:
        begin(before)


def for_up_to(activity: str, seconds: float) -> AbstractContextManager[None]:
    """Sends heartbeats for so long, for work whose progress cannot be seen at all."""
    deadline = time.monotonic() + seconds
    return _while_changing(activity, lambda: min(time.monotonic(), deadline))


def while_data_moves(activity: str) -> AbstractContextManager[None]:
    """Sends heartbeats while the process reads, writes or fills memory, for library calls that report no progress."""

    def moved() -> int:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        return usage.ru_inblock + usage.ru_oublock + usage.ru_majflt + usage.ru_maxrss

    return _while_changing(activity, moved)


@contextmanager
def _while_changing(activity: str, progress: Callable[[], float]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        before = progress()
        while not done.wait(_MIN_INTERVAL_SECONDS):
            if before != (before := progress()):
                beat()

    threading.Thread(target=watch, daemon=True).start()
    try:
        with during(activity):
            yield
    finally:
        done.set()
