"""Supervised fine-tuning: cross-entropy, averaged over all the supervised tokens of a step."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row, count_supervised
from finetune_worker.methods.base import Figures, Method, Needs, Objective, Pause
from finetune_worker.strategies.base import LossFunction


class SftMethod(Method):
    @staticmethod
    def needs(spec: Spec) -> Needs:
        return Needs(weighs_targets_equally=True, may_use_reference=False)

    def objective(self, step: Step, pause: Pause) -> Objective:
        return Objective(step.rows, step.batches, loss_function(step.rows))

    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        def sums(log_probs: Tensor, is_likeliest: Tensor, batch: MicroBatch) -> Tensor:
            return torch.stack([-log_probs.sum(), is_likeliest.sum().to(log_probs)])

        totals, tokens = torch.zeros(2, dtype=torch.float64), 0
        for part in parts:
            totals += self.total(part.batches, sums, 2, pause)
            tokens += sum(map(count_supervised, part.rows))
        loss, accuracy = (totals / tokens).tolist()
        return {"eval_loss": loss, "eval_accuracy": accuracy}


def loss_function(rows: Sequence[Row]) -> LossFunction:
    supervised = sum(map(count_supervised, rows))
    return lambda log_probs, batch: log_probs.sum() * (-batch.weight / supervised)


METHOD = SftMethod
