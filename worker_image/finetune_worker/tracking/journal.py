"""The run's steps, for any tracker to catch up from.

They are packed at about 100 bytes each, and there is no queue besides, so an outage costs no memory however long it is.
"""

import bisect
import math
import operator
import threading
from array import array
from collections.abc import Iterable

from finetune_worker.run_folder.metrics import StepRecord
from finetune_worker.tracking.protocol import Point

_METRICS = {
    name: str(field.alias) for name, field in StepRecord.model_fields.items() if name not in ("step", "time", "writer")
}
_values_of = operator.attrgetter("step", "time", *_METRICS)
_WIDTH = 2 + len(_METRICS)


class Journal:
    """Entries are only ever added, so a step that is recorded again has two."""

    def __init__(self, history: Iterable[StepRecord]) -> None:
        self._values = array("d")
        self._changed = threading.Condition()
        # None until the attempt ends.
        self.finished: bool | None = None
        for record in history:
            self._append(record)

    def __len__(self) -> int:
        return len(self._values) // _WIDTH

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
        return bisect.bisect_left(range(len(self)), step, key=lambda at: int(self._values[at * _WIDTH]))

    def read(self, position: int, limit: int) -> list[Point]:
        """Waits for an entry at that position. Empty if the attempt has ended without one."""
        with self._changed:
            self._changed.wait_for(lambda: len(self) > position or self.finished is not None)
            values = self._values[position * _WIDTH : (position + limit) * _WIDTH]
        return [_point(*values[start : start + _WIDTH]) for start in range(0, len(values), _WIDTH)]

    def pause(self, seconds: float) -> None:
        """The attempt's end cuts it short."""
        with self._changed:
            self._changed.wait_for(lambda: self.finished is not None, seconds)

    def _append(self, record: StepRecord) -> None:
        self._values.fromlist([math.nan if value is None else value for value in _values_of(record)])


def _point(step: float, time: float, *values: float) -> Point:
    named = zip(_METRICS.values(), values, strict=True)
    return Point(int(step), time, {name: value for name, value in named if not math.isnan(value)})
