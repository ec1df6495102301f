"""What every rank needs of a step's episodes in order to train on them."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from finetune_worker.data.rows import TokenSequence
from finetune_worker.run.episodes import NO_LABEL, Episode


@dataclass(frozen=True)
class Sampled:
    """One sequence of an episode. Its loss mask covers the tokens that were sampled."""

    tokens: TokenSequence
    # The sampler's log-probability of each of those tokens.
    log_probs: NDArray[np.float32]
    advantage: float


@dataclass(frozen=True)
class Experience:
    # The sequences of each row's episodes. A row that has none is left out.
    groups: list[list[Sampled]]
    # The step's metrics that follow from its episodes.
    figures: dict[str, Any]
    # The engines that sampled them, which an edit may have changed since.
    samplers: set[str]

    @classmethod
    def of(cls, step: int, groups: Sequence[Sequence[Episode]]) -> "Experience":
        left = [episode for group in groups for episode in group if not episode.failure]
        figures: dict[str, Any] = {"failed_episodes": sum(map(len, groups)) - len(left)}
        if left:
            values = {name: [each.rewards[name] for each in left] for name in left[0].rewards}
            applied = {name: [value for value in own if value is not None] for name, own in values.items()}
            tokens = sum(len(sequence.log_probs) for episode in left for sequence in episode.sequences)
            figures |= {
                "reward": mean_reward(left),
                "rewards": {name: statistics.fmean(own) for name, own in applied.items() if own} or None,
                "completion_length": tokens / len(left),
                "staleness": step - 1 - min(episode.policy_step for episode in left),
            }
        sampled = ([each for episode in group for each in _sampled(episode)] for group in groups)
        return cls(list(filter(None, sampled)), figures, {episode.sampler for episode in left})


def mean_reward(episodes: Sequence[Episode]) -> float | None:
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    return statistics.fmean(rewards) if rewards else None


def _sampled(episode: Episode) -> list[Sampled]:
    return [
        Sampled(
            TokenSequence(np.array(sequence.ids, np.int32), np.array(sequence.labels) != NO_LABEL),
            np.array(sequence.log_probs, np.float32),
            episode.advantage or 0.0,
        )
        for sequence in episode.sequences
        if sequence.log_probs
    ]
