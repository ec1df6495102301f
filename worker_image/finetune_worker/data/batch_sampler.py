"""Chooses the rows of each step's batch. The choice does not depend on the engine or the world size."""

import math
from fractions import Fraction
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from finetune_api.what import Training
from finetune_worker.common import seeds


class BatchSampler:
    def __init__(self, rows: int, training: Training, shuffle: bool, starts_after: int = 0) -> None:
        """The first epoch begins after the step `starts_after`, which is 0 unless the run continues on new rows."""
        self._rows, self._training, self._shuffle, self._starts_after = rows, training, shuffle, starts_after
        self._steps_per_epoch = math.ceil(rows / training.batch_size)
        # The epochs are parsed from text, because 0.1 * 30 is a little over 3 in floating point.
        steps_of_epochs = math.ceil(Fraction(str(training.epochs)) * self._steps_per_epoch)
        self.total_steps = training.max_steps or starts_after + steps_of_epochs

    def rows_of(self, step: int) -> list[int]:
        """Returns the dataset indices of a step's rows. Steps count from 1."""
        epoch, batch = divmod(step - 1 - self._starts_after, self._steps_per_epoch)
        start = batch * self._training.batch_size
        end = min(start + self._training.batch_size, self._rows)
        if not self._shuffle:
            return list(range(start, end))
        return _permutation(self._rows, self._training.seed, epoch)[start:end].tolist()

    def first_epoch(self) -> list[list[int]]:
        """Returns the rows of each step of the first epoch, which include every row that the run will see."""
        last = min(self._starts_after + self._steps_per_epoch, self.total_steps)
        return [self.rows_of(step + 1) for step in range(self._starts_after, last)]


def sequential_batches(rows: int, size: int) -> list[list[int]]:
    return [list(range(start, min(start + size, rows))) for start in range(0, rows, size)]


@lru_cache(maxsize=1)
def _permutation(rows: int, seed: int, epoch: int) -> NDArray[np.intp]:
    return np.argsort(seeds.hash_each(np.arange(rows), seeds.derive("order", seed, epoch)), kind="stable")
