"""Warns of held-out rows that are trained on too. Rows are compared by the hashes of their tokens."""

from array import array
from bisect import bisect_right

import numpy as np
from numpy.typing import NDArray

from finetune_worker.data.mixture import Indices
from finetune_worker.data.warnings import place


class RowOrigins:
    """Remembers each row's file and line, in 16 bytes."""

    def __init__(self) -> None:
        self._lines, self._items = array("q"), array("q")
        # These have each file's name, and the index of its first row.
        self._files: list[str] = []
        self._starts: list[int] = []

    def add(self, file: str, line: int, item: int | None) -> None:
        if self._files[-1:] != [file]:
            self._files.append(file)
            self._starts.append(len(self._lines))
        self._lines.append(line)
        self._items.append(item or 0)

    def where(self, row: int) -> str:
        return place(self._files[bisect_right(self._starts, row) - 1], self._lines[row], self._items[row])


def leak_warnings(train: Indices, held_out: Indices, hashes: NDArray[np.uint64], origins: RowOrigins) -> list[str]:
    if not len(held_out) or not len(leaked := held_out[np.isin(hashes[held_out], hashes[train])]):
        return []
    twin = train[np.argmax(hashes[train] == hashes[leaked[0]])]
    return [
        f"Rows of data.eval are trained on too ({len(leaked):,}), of {len(held_out):,} that are held out, so its loss "
        f"and metrics will look better than they are. The first is {origins.where(leaked[0])}, which equals "
        f"{origins.where(twin)}. Remove them from one side, or use data.evalFraction, which keeps copies together."
    ]
