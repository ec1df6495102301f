"""Loss and token accuracy on the held-out rows. Like a step's loss, neither depends on the engine or the size."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from finetune_worker.data.batches import MicroBatch, micro_batches
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.rows import count_supervised
from finetune_worker.seam import Strategy

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    strategy: Strategy
    dataset: Dataset
    total_steps: int

    def is_due(self, step: int) -> bool:
        every = self.strategy.setup.spec.evaluation.every_steps
        return step == self.total_steps or bool(step and every and step % every == 0)

    def run(self, between_passes: Callable[[], None]) -> tuple[float, float] | None:
        """Every rank calls this, and gets the loss and the accuracy. None if the loss is not finite."""
        strategy, group = self.strategy, self.strategy.setup.group

        def measure(log_probs: Tensor, is_likeliest: Tensor, batch: MicroBatch) -> Tensor:
            between_passes()
            return torch.stack([-log_probs.sum(), is_likeliest.sum().to(log_probs)]) * batch.weight

        sums, tokens = torch.zeros(2, dtype=torch.float64, device=group.device), 0
        # A step's worth at a time, which is known to fit.
        size = max(strategy.setup.spec.training.batch_size, strategy.data_size)
        for start in range(0, len(self.dataset), size):
            rows = [self.dataset[index] for index in range(start, min(start + size, len(self.dataset)))]
            batches = micro_batches(rows, strategy.data_rank, strategy.data_size, strategy.max_tokens)
            sums += strategy.measure([batch.to(group.device) for batch in batches], measure).to(sums)
            tokens += sum(map(count_supervised, rows))
        loss, accuracy = (total / tokens for total in group.totals(sums))
        if not math.isfinite(loss):
            log.warning("The evaluation's loss is %s, so it is not recorded. Try another strategy.precision.", loss)
            return None
        return loss, accuracy
