"""Hands the loop each step's rows and passes, having made them while the step before ran."""

from concurrent.futures import Future, ThreadPoolExecutor

from finetune_worker.data.batches import MicroBatch, micro_batches
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.order import Order
from finetune_worker.data.rows import Row

Step = tuple[list[Row], list[MicroBatch]]


class Steps:
    def __init__(self, dataset: Dataset, order: Order, rank: int, ranks: int, max_tokens: int) -> None:
        self.total = order.total_steps
        self._dataset, self._order, self._share = dataset, order, (rank, ranks, max_tokens)
        self._thread = ThreadPoolExecutor(1, "batches")
        self._ahead: dict[int, Future[Step]] = {}

    def take(self, step: int) -> Step:
        made = (self._ahead.pop(step, None) or self._thread.submit(self._make, step)).result()
        if step < self.total:
            self._ahead = {step + 1: self._thread.submit(self._make, step + 1)}
        return made

    def _make(self, step: int) -> Step:
        rows = [self._dataset[index] for index in self._order.rows_of(step)]
        return rows, micro_batches(rows, *self._share)
