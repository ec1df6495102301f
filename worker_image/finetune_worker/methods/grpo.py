"""Group relative policy optimisation: sample rollouts for each prompt, and move towards those that score best."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.common import seeds
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row, TokenSequence, count_supervised, count_tokens
from finetune_worker.methods.base import Figures, Method, Needs, Objective, Pause, Run
from finetune_worker.models.loaders import declared_stop_ids, load_tokenizer
from finetune_worker.rollout.functions import FunctionClient, require_python
from finetune_worker.rollout.sampler import Sampler, SamplingRequest
from finetune_worker.rollout.shares import Shares
from finetune_worker.strategies.base import LossFunction

_SAMPLES_EVERY_STEPS, _SAMPLED_PROMPTS, _SAMPLED_ROLLOUTS = 10, 2, 4


@dataclass(frozen=True)
class Rollout:
    """One sampled completion, with its rewards."""

    ids: list[int]
    # Each reward function's value, before its weight is applied.
    rewards: list[float]


class GrpoMethod(Method):
    @staticmethod
    def needs(spec: Spec) -> Needs:
        assert spec.grpo
        require_python("reward", spec.grpo.rewards)
        return Needs(
            has_dropout=False,
            keeps_initial_model=spec.grpo.beta > 0,
            samples=spec.grpo.generations,
            new_tokens=spec.grpo.max_new_tokens,
        )

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert self.spec.grpo
        self._settings, files = self.spec.grpo, self.setup.model_spec.files
        self._weights = np.array([reward.weight for reward in self._settings.rewards])
        self._rewards = FunctionClient("reward", self._settings.rewards, self.spec.failure_policy, run.user_code)
        self._tokenizer = load_tokenizer(files)
        self._stop_ids = {*declared_stop_ids(files, self._tokenizer), *run.turn_end_ids}
        self._policy = self.policy_copy
        self._sampler = Sampler(self._policy.model, self.setup, self._stop_ids, self._settings.temperature)
        self._reference = self._policy.initial_log_prob_model() if self._settings.beta else None
        self._shares = Shares(self.group)

    def deal(self, rows: Sequence[Row]) -> list[MicroBatch]:
        return []

    def objective(self, step: Step, pause: Pause) -> Objective:
        rollouts = self._roll_out(step, step.number, self._settings.generations, pause)
        self._store_samples(step, rollouts)
        groups = [
            [_prompt_and_completion(row[0], rollout.ids) for rollout in own]
            for row, own in zip(step.rows, rollouts, strict=True)
        ]
        each = np.array([[rollout.rewards for rollout in own] for own in rollouts])
        rewards, tokens = each @ self._weights, sum(map(count_supervised, groups))
        advantages = advantages_of(rewards)
        # Without the KL penalty, a group with no advantage has no gradient. But the engine needs one micro-batch.
        kept = [index for index, own in enumerate(advantages) if self._reference or own.any()] or [0]
        tallies = torch.zeros(2, dtype=torch.float64, device=self.group.device)
        loss_of = self._loss_function(torch.from_numpy(advantages[kept].ravel()), tokens, tallies)

        def figures(totals: list[float]) -> Figures:
            names = (reward.name for reward in self._settings.rewards)
            return {
                "reward": rewards.mean(),
                "rewards": dict(zip(names, each.mean((0, 1)), strict=True)),
                "completion_length": tokens / rewards.size,
                **({"kl": totals[0] / totals[1]} if self._reference else {}),
            }

        return Objective(groups, self._micro_batches([groups[index] for index in kept]), loss_of, tallies, figures)

    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        rewards = [own[0].rewards for part in parts for own in self._roll_out(part, "eval", 1, pause)]
        reward = float(np.mean(rewards @ self._weights))
        return {"eval_loss": -reward, "eval_reward": reward}

    def _loss_function(self, advantages: Tensor, tokens: int, tallies: Tensor) -> LossFunction:
        advantages = advantages.to(self.group.device, torch.float32)

        def loss_of(log_probs: Tensor, batch: MicroBatch) -> Tensor:
            # The ratio to the policy that sampled is 1, since there is one update for each batch.
            losses = (log_probs - log_probs.detach()).exp() * -advantages[batch.numbers][batch.owners]
            if self._reference:
                with torch.no_grad():
                    reference = self._reference(batch)
                gap = (reference - log_probs) * batch.weight
                penalties = gap.expm1() - gap
                tallies.add_(torch.stack([penalties, torch.ones_like(gap)]).detach().sum(1) * batch.weight)
                losses = losses + self._settings.beta * penalties
            return losses.sum() * (batch.weight / tokens)

        return loss_of

    def _micro_batches(self, groups: list[Row]) -> list[MicroBatch]:
        """Keeps one prompt's rollouts together where it can, since a micro-batch computes a shared prefix once."""
        strategy, bundles = self.strategy, list[Row]()
        max_tokens = min(strategy.max_tokens, -(-sum(map(count_tokens, groups)) // strategy.data_size))
        for group in groups:
            for index, sequence in enumerate(group):
                if not index or count_tokens(bundles[-1]) + len(sequence) > max_tokens:
                    bundles.append([])
                bundles[-1].append(sequence)
        return strategy.micro_batches(bundles, whole_rows=True)

    def _roll_out(self, step: Step, occasion: int | str, count: int, pause: Pause) -> list[list[Rollout]]:
        """Gives `count` rollouts for each row. Every rank samples and scores a part, and receives them all."""
        self._policy.refresh()
        wanted = [
            (index, row[0], number)
            for index, row in zip(step.indices, step.rows, strict=True)
            for number in range(count)
        ]
        longest, seed = self.setup.longest_sequence, self.spec.training.seed

        def roll_out(own: Sequence[tuple[int, TokenSequence, int]]) -> list[Rollout]:
            requests = [
                SamplingRequest(
                    prompt.ids,
                    min(self._settings.max_new_tokens, longest - len(prompt)),
                    seeds.derive("sample", seed, occasion, index, number),
                )
                for index, prompt, number in own
            ]
            sampled = zip(own, requests, self._sampler.sample(requests, pause), strict=True)
            return [Rollout(ids, self._score(prompt, ids, request.seed)) for (_, prompt, _), request, ids in sampled]

        rollouts = self._shares.map(roll_out, wanted)
        return [rollouts[index : index + count] for index in range(0, len(rollouts), count)]

    def _score(self, prompt: TokenSequence, ids: list[int], seed: int) -> list[float]:
        row = json.loads(prompt.source)
        return self._rewards.call_each({**row["cells"], "completion": self._text(ids)}, row["where"], seed)

    def _text(self, ids: list[int]) -> str:
        without_stop = ids[:-1] if ids[-1] in self._stop_ids else ids
        return self._tokenizer.decode(without_stop, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _store_samples(self, step: Step, rollouts: list[list[Rollout]]) -> None:
        is_due = step.number in (1, self.run.order.total_steps) or step.number % _SAMPLES_EVERY_STEPS == 0
        if not (is_due and self.group.leads):
            return
        names, lines = [reward.name for reward in self._settings.rewards], []
        for row, own in zip(step.rows[:_SAMPLED_PROMPTS], rollouts, strict=False):
            source = json.loads(row[0].source)
            for rollout in own[:_SAMPLED_ROLLOUTS]:
                sample = {
                    "row": source["where"],
                    "prompt": source["cells"]["prompt"],
                    "completion": self._text(rollout.ids),
                }
                lines.append(
                    json.dumps(sample | {"rewards": dict(zip(names, rollout.rewards, strict=True))}, ensure_ascii=False)
                )
        self.run.fence.check()
        self.run.store.write(f"samples/step-{step.number:08}.jsonl", "\n".join([*lines, ""]).encode(errors="replace"))


def advantages_of(rewards: NDArray[np.float64]) -> NDArray[np.float64]:
    """Normalises the rewards within each prompt's group. Both arrays are shaped [prompts, generations]."""
    # The mean of equal numbers may round to another, but that of zeros does not.
    rewards = rewards - rewards[:, :1]
    return (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, ddof=1, keepdims=True) + 1e-4)


def _prompt_and_completion(prompt: TokenSequence, completion: list[int]) -> TokenSequence:
    return TokenSequence.with_spans([*prompt.ids.tolist(), *completion], [(len(prompt), len(prompt) + len(completion))])


METHOD = GrpoMethod
