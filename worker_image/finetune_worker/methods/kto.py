"""Kahneman-Tversky optimisation. A row is one answer, with a label that says whether it is desirable."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.data.batch_sampler import sequential_batches
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row
from finetune_worker.methods.base import DataReview, Figures, Method, Needs, Objective, Pause, Run
from finetune_worker.methods.reference_scores import ReferenceScores, scores_of
from finetune_worker.rollout.built_in_metrics import NEED_NO_ANSWER
from finetune_worker.rollout.reference import EngineReference

# The desirable rows together should weigh about as much as the undesirable ones.
_LEAST_BALANCE, _MOST_BALANCE = 3 / 4, 4 / 3
_TALLIES = 5
# Each epoch pairs the rows anew. The reference scores all of a short run's pairs beforehand, which takes no memory. A
# longer run would start late that way, so it keeps the reference's weights on the host and scores them step by step.
_EPOCHS_SCORED_AHEAD = 3


class KtoMethod(Method):
    @staticmethod
    def needs(spec: Spec) -> Needs:
        return Needs(has_dropout=False, joins_rows=True, swaps_reference_beyond_epochs=_EPOCHS_SCORED_AHEAD)

    @staticmethod
    def review(spec: Spec, train: Dataset) -> DataReview:
        good = sum(json.loads(source)["label"] for source in train.sources())
        bad, settings = len(train) - good, spec.kto
        counts = f"{good:,} desirable and {bad:,} undesirable"
        review = DataReview([f"Labels: {counts} ({good / len(train):.0%} desirable)."])
        of_good, of_bad = good * settings.desirable_weight, bad * settings.undesirable_weight
        if not (good and bad):
            review.warnings.append(f"The labels are {counts}, but kto needs both kinds to learn their difference.")
        elif not _LEAST_BALANCE * of_bad <= of_good <= _MOST_BALANCE * of_bad:
            weights = f"desirableWeight: {max(1, bad / good):.3g}, undesirableWeight: {max(1, good / bad):.3g}"
            review.warnings.append(
                f"The labels are {counts}, and the weights do not make up for that, so one kind outweighs the other. "
                f"Set kto: {{{weights}}}."
            )
        built_in = [metric.name for metric in spec.evaluation.metrics if metric.is_built_in]
        compared = [name for name in built_in if name not in NEED_NO_ANSWER]
        if compared and bad and spec.data.eval_fraction:
            review.warnings.append(
                f"The metric {compared[0]} takes a held-out row's answer for the right one, even if it is undesirable. "
                "Give data.eval only desirable rows, in place of data.evalFraction."
            )
        return review

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.attempt
        self._settings, reference = self.spec.kto, ReferenceScores(self)
        self._reference = reference.by_row("train", run.train, epoch := run.order.first_epoch())[:, 0]
        numbers = range(run.attempt.identity.start_step + 1, run.order.total_steps + 1)
        self._mismatched: dict[int, float] = {}
        if len(numbers) > _EPOCHS_SCORED_AHEAD * len(epoch):
            self._engine_reference = EngineReference(self.strategy)
        else:
            means = self._mismatched_means(reference, "train", run.train, list(map(run.order.rows_of, numbers)))
            self._mismatched = dict(zip(numbers, means, strict=True))
        if run.held_out:
            # A part is a step's batch, since the KL term would otherwise depend on the world size.
            self.part_size = self.spec.training.batch_size
            parts = sequential_batches(len(run.held_out), self.part_size)
            self._held_out_reference = reference.by_row("eval", run.held_out, parts)[:, 0]
            self._held_out_mismatched = self._mismatched_means(reference, "eval", run.held_out, parts)

    def objective(self, step: Step, pause: Pause) -> Objective:
        kl, device = self._kl(step.rows, self._mismatched.get(step.number), pause), self.group.device
        reference, labels = self._reference[step.indices].to(device), _labels(step.rows).to(device)
        tallies = reference.new_zeros(_TALLIES)

        def loss_of(log_probs: Tensor, batch: MicroBatch) -> Tensor:
            log_ratios, own = batch.sum_by_sequence(log_probs) - reference[batch.numbers], labels[batch.numbers]
            tallies.add_(self._tallies(log_ratios.detach(), own, kl) * batch.weight)
            return (self._losses(log_ratios, own, kl).sum() * (batch.weight / len(step.rows))).float()

        return Objective(step.rows, step.batches, loss_of, tallies, lambda totals: {"kl": kl, **_figures(totals)})

    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        loss, totals = 0.0, torch.zeros(_TALLIES, dtype=torch.float64)
        for part, mismatched in zip(parts, self._held_out_mismatched, strict=True):
            kl, labels = self._kl(part.rows, mismatched, pause), _labels(part.rows)
            log_ratios = scores_of(self, part.batches, part.rows, pause)[:, 0] - self._held_out_reference[part.indices]
            loss += self._losses(log_ratios, labels, kl).sum().item()
            totals += self._tallies(log_ratios, labels, kl)
        figures = _figures(totals.tolist())
        accuracy = figures.pop("reward_accuracy")
        own = {f"eval_{name}": value for name, value in figures.items()}
        return {"eval_loss": loss / len(self._held_out_reference), "eval_accuracy": accuracy, **own}

    def _losses(self, log_ratios: Tensor, labels: Tensor, kl: float) -> Tensor:
        settings = self._settings
        gains = settings.beta * (log_ratios - kl)
        return torch.where(
            labels, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
        )

    def _tallies(self, log_ratios: Tensor, labels: Tensor, kl: float) -> Tensor:
        rewards, is_right = self._settings.beta * log_ratios, torch.where(labels, log_ratios > kl, log_ratios < kl)
        return torch.stack([rewards * labels, labels, rewards * ~labels, ~labels, is_right]).sum(1)

    def _kl(self, rows: Sequence[Row], reference: float | None, pause: Pause) -> float:
        """Estimates how far the policy has moved as a whole, on answers that do not belong to their prompts.

        `reference` is the reference's mean score of those, if it has been stored.
        """
        if len(rows) < 2:
            return 0.0
        mismatched = _mismatched(rows, self.setup.longest_sequence)
        score = partial(scores_of, self, self.deal(mismatched), mismatched, pause)
        if reference is None:
            with self._engine_reference.swapped_in():
                reference = score().mean().item()
        return max(0.0, score().mean().item() - reference)

    def _mismatched_means(
        self, reference: ReferenceScores, name: str, dataset: Dataset, steps: list[list[int]]
    ) -> list[float]:
        def rows_of(indices: list[int]) -> list[Row]:
            return _mismatched([dataset[index] for index in indices], self.setup.longest_sequence)

        scores = reference.in_order(name, steps, rows_of, f"mismatched-{self.spec.training.batch_size}")
        return [of_step.mean().item() for of_step in scores.split(list(map(len, steps)))]


def _labels(rows: Sequence[Row]) -> Tensor:
    return torch.tensor([json.loads(answer.source)["label"] for (answer,) in rows])


def _mismatched(rows: Sequence[Row], limit: int) -> list[Row]:
    """Gives each prompt the answer of the row before, cut off where the two together would pass the limit."""
    joined = []
    for (own,), (before,) in zip(rows, [rows[-1], *rows[:-1]], strict=True):
        prompt, answer = slice(own.supervised.argmax()), slice(before.supervised.argmax(), None)
        ids = np.concatenate([own.ids[prompt], before.ids[answer]])
        supervised = np.concatenate([own.supervised[prompt], before.supervised[answer]])
        joined.append([replace(own, ids=ids[:limit], supervised=supervised[:limit])])
    return joined


def _figures(totals: list[float]) -> Figures:
    good_rewards, good, bad_rewards, bad, right = totals
    figures = {"reward_accuracy": right / (good + bad)}
    figures |= {"desirable_reward": good_rewards / good} if good else {}
    figures |= {"undesirable_reward": bad_rewards / bad} if bad else {}
    return figures | ({"reward_margin": good_rewards / good - bad_rewards / bad} if good and bad else {})


METHOD = KtoMethod
