"""Group relative policy optimisation: run a group of episodes for each row, and move towards those that score best."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row, TokenSequence, count_supervised, count_tokens
from finetune_worker.episodes.context import EpisodeContext
from finetune_worker.episodes.experience import Sampled
from finetune_worker.episodes.rollouts import Rollouts
from finetune_worker.methods.base import Figures, Method, Needs, Objective, Pause, Run
from finetune_worker.rollout.functions import require_python
from finetune_worker.rollout.reference import EngineReference
from finetune_worker.strategies.base import LossFunction

# The engine needs a micro-batch even in a step whose episodes have no tokens.
_PLACEHOLDER = Sampled(TokenSequence.with_spans([0, 0], [(1, 2)]), np.zeros(1, np.float32), advantage=0.0)
# This gives the reference model's log-probabilities of a micro-batch's targets.
Reference = Callable[[MicroBatch], Tensor]


class _Targets:
    """What is known of a step's sampled tokens, on the device."""

    def __init__(self, sequences: list[Sampled], device: torch.device) -> None:
        # There is an advantage for each sequence, and a log-probability for each of all the sequences' targets.
        self.advantages = torch.tensor([each.advantage for each in sequences], dtype=torch.float32).to(device)
        self.sampler_log_probs = torch.from_numpy(np.concatenate([each.log_probs for each in sequences])).to(device)
        self._starts = torch.tensor([0, *(len(each.log_probs) for each in sequences)]).cumsum(0).to(device)

    def places(self, batch: MicroBatch) -> Tensor:
        """Returns where each of a micro-batch's targets is among the step's."""
        owners = batch.owners
        within = torch.arange(len(owners), device=owners.device) - torch.searchsorted(owners, owners)
        return self._starts[batch.numbers][owners] + within


class GrpoMethod(Method):
    @staticmethod
    def needs(spec: Spec) -> Needs:
        assert spec.grpo
        require_python("reward", spec.grpo.rewards)
        require_python("agent", [spec.agent] if spec.agent else [])
        return Needs(
            has_dropout=False,
            keeps_initial_model=spec.grpo.beta > 0,
            samples=spec.grpo.generations,
            new_tokens=spec.grpo.max_new_tokens,
            temperature=spec.grpo.temperature,
        )

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert self.spec.grpo
        assert run.attempt
        self._settings, beta, has_copy = self.spec.grpo, self.spec.grpo.beta, not self.spec.rollout_replicas
        self._reference_model = self.policy_copy.initial_log_prob_model() if beta and has_copy else None
        self._engine_reference = EngineReference(self.strategy) if beta and not has_copy else None
        context = EpisodeContext(
            spec=self.spec,
            attempt=run.attempt,
            train=run.train,
            held_out=run.held_out,
            order=run.order,
            generation=self.generation,
            chat=self.chat_format,
            user_code=run.user_code,
        )
        self._rollouts = Rollouts(context)

    def deal(self, rows: Sequence[Row]) -> list[MicroBatch]:
        return []

    def objective(self, step: Step, pause: Pause) -> Objective:
        experience = self._rollouts.for_step(step.number, pause)
        rows = [[each.tokens for each in group] for group in experience.groups]
        # Without the KL penalty, a group with no advantage has no gradient.
        kept = [group for group in experience.groups if self._settings.beta or any(each.advantage for each in group)]
        kept = kept or experience.groups[:1] or [[_PLACEHOLDER]]
        batches = self._micro_batches([[each.tokens for each in group] for group in kept])
        if not rows:
            batches = [replace(batch, weight=0.0) for batch in batches]
        tallies = torch.zeros(3, dtype=torch.float64, device=self.group.device)
        targets = _Targets(list(chain(*kept)), self.group.device)
        tokens, reference = max(1, sum(map(count_supervised, rows))), self._reference(batches, targets, pause)

        def figures(totals: list[float]) -> Figures:
            gaps, penalties, count = totals
            if not count:
                return experience.figures
            self._rollouts.note_gap(gaps / count)
            kl = {"kl": penalties / count} if reference else {}
            return experience.figures | {"log_prob_gap": gaps / count, **kl}

        # The built-in sampler has the trainer's own layers, so with the same weights any ratio would be only rounding.
        is_off_policy = bool(self._settings.max_staleness) or experience.samplers != {"builtin"}
        loss_of = self._loss_function(targets, reference, is_off_policy, tokens, tallies)
        return Objective(rows, batches, loss_of, tallies, figures)

    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        reward = self._rollouts.held_out_reward(next(iter(parts)).number, pause)
        return {} if reward is None else {"eval_loss": 0 - reward, "eval_reward": reward}

    def finish(self) -> None:
        super().finish()
        self._rollouts.finish()

    def _reference(self, batches: list[MicroBatch], targets: _Targets, pause: Pause) -> Reference | None:
        if not self._engine_reference:
            return self._reference_model
        known = torch.zeros_like(targets.sampler_log_probs)
        for batch, values in zip(batches, self._engine_reference.log_probs(batches, pause), strict=True):
            if batch.weight and values is not None:
                known[targets.places(batch.to(self.group.device))] = values
        return lambda batch: known[targets.places(batch)]

    def _loss_function(
        self, targets: _Targets, reference: Reference | None, is_off_policy: bool, tokens: int, tallies: Tensor
    ) -> LossFunction:
        settings = self._settings

        def loss_of(log_probs: Tensor, batch: MicroBatch) -> Tensor:
            log_ratios = log_probs.detach() - targets.sampler_log_probs[targets.places(batch)]
            weights = -targets.advantages[batch.numbers][batch.owners]
            if is_off_policy:
                weights = weights * log_ratios.exp().clamp(max=settings.max_importance_ratio)
            # This has the value of the weights, and the gradient of the weights times the log-probabilities.
            losses = (log_probs - log_probs.detach()).exp() * weights
            penalties = torch.zeros_like(log_probs)
            if reference:
                with torch.no_grad():
                    reference_log_probs = reference(batch)
                gap = (reference_log_probs - log_probs) * batch.weight
                penalties = gap.expm1() - gap
                losses = losses + settings.beta * penalties
            sums = torch.stack([log_ratios.abs(), penalties.detach(), torch.ones_like(penalties)]).sum(1)
            tallies.add_(sums * batch.weight)
            return losses.sum() * (batch.weight / tokens)

        return loss_of

    def _micro_batches(self, groups: list[Row]) -> list[MicroBatch]:
        """Keeps one row's sequences together where it can, since a micro-batch computes a shared prefix once."""
        strategy, bundles = self.strategy, list[Row]()
        max_tokens = min(strategy.max_tokens, -(-sum(map(count_tokens, groups)) // strategy.data_size))
        for group in groups:
            for index, sequence in enumerate(group):
                if not index or count_tokens(bundles[-1]) + len(sequence) > max_tokens:
                    bundles.append([])
                bundles[-1].append(sequence)
        return strategy.micro_batches(bundles, whole_rows=True)


METHOD = GrpoMethod
