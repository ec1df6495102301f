"""The metrics of all the run's steps, from which any tracker can catch up.

A step is packed into about 100 bytes and there is no other queue, so an outage of any length costs no extra memory.
"""

import bisect
import math
import threading
from array import array
from collections.abc import Iterable

from finetune_worker.run.metrics import StepRecord
from finetune_worker.tracking.protocol import MetricPoint

_NOT_METRICS = ("step", "time", "writer")


class MetricHistory:
    """An append-only list of steps' metrics. A step that is recorded again has two entries."""

    def __init__(self, records: Iterable[StepRecord]) -> None:
        self._steps, self._times = array("q"), array("d")
        # Each metric has a column, with NaN where an entry lacks that metric.
        self._columns: dict[str, array[float]] = {}
        self._changed = threading.Condition()
        # This is None until the attempt ends, and then says whether the job has finished.
        self.finished: bool | None = None
        for record in records:
            self._append(record)

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, record: StepRecord) -> None:
        with self._changed:
            self._append(record)
            self._changed.notify_all()

    def end(self, finished: bool) -> None:
        with self._changed:
            if self.finished is None:
                self.finished = finished
            self._changed.notify_all()

    def position_of(self, step: int) -> int:
        return bisect.bisect_left(self._steps, step)

    def read(self, position: int, limit: int) -> list[MetricPoint]:
        """Waits for entries from this position on. The result is empty if the attempt has ended without one."""
        with self._changed:
            self._changed.wait_for(lambda: len(self) > position or self.finished is not None)
            return [self._point(index) for index in range(position, min(position + limit, len(self)))]

    def pause(self, seconds: float) -> None:
        """Waits for this many seconds, or until the attempt ends."""
        with self._changed:
            self._changed.wait_for(lambda: self.finished is not None, seconds)

    def _append(self, record: StepRecord) -> None:
        metrics = {name: value for name, value in record.to_dict().items() if name not in _NOT_METRICS}
        for group in [name for name, value in metrics.items() if isinstance(value, dict)]:
            metrics |= {f"{group}/{name}": value for name, value in metrics.pop(group).items()}
        for name in metrics.keys() - self._columns.keys():
            self._columns[name] = array("d", [math.nan]) * len(self)
        for name, column in self._columns.items():
            column.append(metrics.get(name, math.nan))
        self._times.append(record.time)
        self._steps.append(record.step)

    def _point(self, index: int) -> MetricPoint:
        metrics = {name: column[index] for name, column in self._columns.items() if not math.isnan(column[index])}
        return MetricPoint(self._steps[index], self._times[index], metrics)
