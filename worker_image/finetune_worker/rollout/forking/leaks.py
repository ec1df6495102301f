"""Finds what an episode has left behind in its process, which is then not used for another."""

import asyncio
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from finetune_worker.rollout.forking.usage import anonymous_memory
from finetune_worker.rollout.generators import SeededLoop

# Connection pools and caches grow a little with no leak.
_SPARE_DESCRIPTORS, _SPARE_BYTES = 16, 64 * 2**20


@dataclass(frozen=True)
class Holdings:
    """What this process holds at one moment."""

    # Whatever could act during a later episode: threads, child processes, tasks and timers.
    actors: frozenset[object]
    descriptors: int
    memory: int
    # What a later episode would silently inherit.
    settings: tuple[object, ...]

    @classmethod
    def now(cls, loop: SeededLoop) -> "Holdings":
        children = psutil.Process().children(recursive=True) if _has_children() else []
        alarm = ["alarm"] if signal.getitimer(signal.ITIMER_REAL)[0] else []
        return cls(
            frozenset([*threading.enumerate(), *children, *asyncio.all_tasks(loop), *loop.timers, *alarm]),
            sum(1 for _ in Path("/proc/self/fd").iterdir()),
            anonymous_memory(os.getpid()),
            (Path("/proc/self/cwd").readlink(), dict(os.environb)),
        )

    def exceed(self, earlier: "Holdings") -> bool:
        return (
            not self.actors <= earlier.actors
            or self.descriptors > earlier.descriptors + _SPARE_DESCRIPTORS
            or self.memory > earlier.memory + _SPARE_BYTES
            or self.settings != earlier.settings
        )


class EpisodeThreads(ThreadPoolExecutor):
    """The event loop's executor during one episode, whose idle threads are no leak."""

    def __init__(self) -> None:
        super().__init__()
        self._work: set[Future[Any]] = set()

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        self._work.add(future := super().submit(function, *args, **kwargs))
        future.add_done_callback(self._work.discard)
        return future

    def end(self) -> None:
        # Waiting would take for ever if the episode has left a thread at work.
        self.shutdown(wait=all(future.done() for future in self._work.copy()))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
