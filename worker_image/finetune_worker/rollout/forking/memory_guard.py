"""Kills the episode that is about to use up the memory, since Kubernetes would kill the whole container for it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

from finetune_worker.rollout.forking.process import Process
from finetune_worker.rollout.forking.usage import ProcessTable, free_memory
from finetune_worker.rollout.functions import ProcessLost

_LOOK_SECONDS = 0.1
# The guard acts once less than this share is left of the memory that was free at first, and less than these bytes.
_RESERVE_SHARE, _LARGEST_RESERVE = 0.1, 2 * 2**30
# An episode that has grown by less than this is not the cause.
_INNOCENT_BYTES = 128 * 2**20


class MemoryGuard:
    def __init__(self, usual_bytes: int) -> None:
        """`usual_bytes` is what a process takes before its episode."""
        self._allowed = usual_bytes + _INNOCENT_BYTES
        self._reserve = min(_RESERVE_SHARE * free_memory(), _LARGEST_RESERVE)
        self._watched, self._table = set[Process](), ProcessTable()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_room(self) -> bool:
        """Without room no process is kept for another episode, since many small leaks add up too."""
        return free_memory() > 2 * self._reserve

    @contextmanager
    def watching(self, process: Process) -> Iterator[None]:
        self._watched.add(process)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_LOOK_SECONDS, self._look)
        try:
            yield
        finally:
            self._watched.remove(process)

    def _look(self) -> None:
        self._timer, pause = None, _LOOK_SECONDS
        if not (processes := list(self._watched)):
            return
        if free_memory() < self._reserve:
            sizes = [usage.memory for usage in self._table.usage_below(one.supervisor_id for one in processes)]
            if (largest := max(sizes)) > self._allowed:
                problem = f"took {largest >> 20} MiB of memory, and was killed because hardly any was left"
                processes[sizes.index(largest)].kill(ProcessLost(problem))
            # Its memory takes a moment to come back, and looking at every process is costly.
            pause *= 5
        self._timer = asyncio.get_running_loop().call_later(pause, self._look)
