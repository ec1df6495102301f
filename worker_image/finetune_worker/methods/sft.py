"""Supervised fine-tuning: cross-entropy, averaged over all the supervised tokens of a step."""

from collections.abc import Sequence

from finetune_worker.data.rows import Row, count_supervised
from finetune_worker.seam import LossFunction, Method


class Sft(Method):
    weighs_targets_equally = True

    def loss_function(self, rows: Sequence[Row]) -> LossFunction:
        supervised = sum(map(count_supervised, rows))
        return lambda log_probs, batch: log_probs.sum() * (-batch.weight / supervised)


METHOD = Sft
