"""On-policy distillation: the student samples, and moves towards the tokens that a frozen teacher finds likelier."""

from collections.abc import Iterable
from itertools import chain

import torch
from torch import Tensor

from finetune_api.methods import Grpo
from finetune_api.spec import Spec
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.methods.base import Figures, Needs, Objective, Pause, Run
from finetune_worker.methods.policy_gradient import PolicyGradientMethod, Targets, token_losses
from finetune_worker.rollout.scoring_model import ScoringModel

_MAX_IMPORTANCE_RATIO = Grpo.model_fields["max_importance_ratio"].default


class DistillMethod(PolicyGradientMethod):
    @staticmethod
    def needs(spec: Spec) -> Needs:
        assert spec.distill
        return Needs(
            has_dropout=False,
            may_use_reference=False,
            samples=spec.distill.generations,
            new_tokens=spec.distill.max_new_tokens,
            temperature=spec.distill.temperature,
        )

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._teacher = ScoringModel(run.scoring_models["distill.teacher"], self.setup)

    def objective(self, step: Step, pause: Pause) -> Objective:
        experience = self.rollouts.for_step(step.number, pause)
        rows = [[each.tokens for each in group] for group in experience.groups]
        targets = Targets(list(chain(*experience.groups)), self.group.device)
        teacher = self._teacher.log_probs(list(chain(*rows)), pause)
        max_ratio = _MAX_IMPORTANCE_RATIO if self.is_off_policy(experience) else None
        tallies = torch.zeros(3, dtype=torch.float64, device=self.group.device)

        def loss_of(log_probs: Tensor, batch: MicroBatch) -> Tensor:
            places, student = targets.places(batch), log_probs.detach()
            advantages, log_ratios = teacher[places] - student, student - targets.sampler_log_probs[places]
            tallies.add_(torch.stack([-advantages, log_ratios.abs(), torch.ones_like(student)]).sum(1) * batch.weight)
            return token_losses(log_probs, advantages, log_ratios, max_ratio).sum() * (batch.weight / len(teacher))

        def figures(totals: list[float]) -> Figures:
            divergence, gaps, count = totals
            self.rollouts.note_gap(gaps / count)
            length = experience.figures["completion_length"]
            return {"reverse_kl": divergence / count, "completion_length": length, "log_prob_gap": gaps / count}

        return Objective(rows, self.micro_batches(rows), loss_of, tallies, figures)

    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        experience = self.rollouts.held_out(next(iter(parts)).number, pause)
        assert experience
        sequences, difference, tokens = [each.tokens for each in chain(*experience.groups)], 0.0, 0
        for start in range(0, len(sequences), self.part_size):
            part = sequences[start : start + self.part_size]
            batches, teacher = self.micro_batches([[each] for each in part]), self._teacher.log_probs(part, pause)
            student = self.total(batches, lambda log_probs, *_: log_probs.double().sum()[None], 1, pause)
            difference += student.item() - teacher.double().sum().item()
            tokens += len(teacher)
        divergence = difference / tokens
        return {
            "eval_loss": divergence,
            "eval_reverse_kl": divergence,
            "eval_completion_length": tokens / len(sequences),
        }


METHOD = DistillMethod
