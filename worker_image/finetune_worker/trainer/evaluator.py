"""Evaluates the model on the held-out rows. The figures depend on neither the engine nor the world size."""

import logging
import math
from dataclasses import dataclass

from finetune_api.methods import block_of
from finetune_worker.data.batch_sampler import sequential_batches
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.prefetcher import Step, one_ahead
from finetune_worker.methods.base import Figures, Method, Pause
from finetune_worker.trainer.answers import AnswerEvaluator

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Evaluator:
    method: Method
    dataset: Dataset
    total_steps: int
    answers: AnswerEvaluator | None

    @classmethod
    def of(cls, method: Method, data_key: str, total_steps: int) -> "Evaluator | None":
        """Returns None for a job that holds no rows out."""
        if not method.run.held_out:
            return None
        answers = AnswerEvaluator(method, data_key) if method.spec.evaluation.metrics else None
        return cls(method, method.run.held_out, total_steps, answers)

    def is_due(self, step: int) -> bool:
        every = self.method.spec.evaluation.every_steps
        return step == self.total_steps or bool(every and step % every == 0)

    def run(self, step: int, pause: Pause) -> Figures | None:
        """Every rank calls this and gets the same figures, or None if there is no finite loss."""
        parts = sequential_batches(len(self.dataset), self.method.part_size)
        steps = one_ahead(Step.of(step, rows, self.dataset, self.method.deal) for rows in parts)
        figures = self.method.evaluate(steps, pause)
        if not figures:
            return None
        if not math.isfinite(loss := figures["eval_loss"]):
            log.warning("The evaluation's loss is %s, so it is not recorded. Try another strategy.precision.", loss)
            return None
        return figures | {"eval_metrics": self.answers.run(step, pause)} if self.answers else figures


def describe(figures: Figures, method: str) -> str:
    """Lists an evaluation's figures for the log. Without its label, token accuracy is taken for right answers."""
    labels = {"eval_accuracy": block_of(method).accuracy_name}
    own = {
        labels.get(name, name.replace("_", " ")): value
        for name, value in figures.items()
        if name.startswith("eval_") and name != "eval_metrics"
    }
    return ", ".join(f"{name} {value:.4f}" for name, value in [*own.items(), *figures.get("eval_metrics", {}).items()])
