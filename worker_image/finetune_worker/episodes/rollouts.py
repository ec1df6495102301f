"""Gives every rank each step's episodes, whether they are run now or were stored by an earlier attempt."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import chain
from typing import TypeVar

from finetune_worker.distributed.group import HostCollectives
from finetune_worker.episodes.batch import Play
from finetune_worker.episodes.completions import Completions
from finetune_worker.episodes.context import EpisodeContext
from finetune_worker.episodes.coordinator import Coordinator
from finetune_worker.episodes.experience import Experience
from finetune_worker.episodes.tasks import Task
from finetune_worker.inference.base import Tokens
from finetune_worker.rollout.generation import ConcurrentGeneration, Pause
from finetune_worker.run.episodes import Episode, Occasion

T = TypeVar("T")
Collect = Callable[[Coordinator, Sequence[Occasion], Play, Pause], T]


class Rollouts:
    """Every rank must call the same methods in the same order."""

    def __init__(self, context: EpisodeContext) -> None:
        grpo = context.spec.grpo
        assert grpo
        self._context, self._generation, self._collectives = context, context.generation, HostCollectives()
        longest = context.generation.setup.strategy.setup.longest_sequence
        self._completions = Completions(context.chat, grpo.max_new_tokens, longest, grpo.temperature)
        self._coordinator: Coordinator | None = None
        self._collectives.run_on_rank_0(self._make_coordinator)

    def for_step(self, step: int, pause: Pause) -> Experience:
        """Also starts the later steps that the present weights are fresh enough for."""
        last = min(step + self._context.spec.max_staleness, self._context.order.total_steps)
        occasions = [Occasion(each) for each in range(step, last + 1)]
        return self._run(Coordinator.experience, occasions, step - 1, pause)

    def held_out_reward(self, step: int, pause: Pause) -> float | None:
        """Returns the mean reward of one episode for each held-out row, or None if most have failed."""
        return self._run(Coordinator.held_out_reward, [Occasion(step, is_evaluation=True)], step, pause)

    def note_gap(self, gap: float) -> None:
        if self._coordinator:
            self._coordinator.watch.note_gap(gap)

    def finish(self) -> None:
        """Rank 0 alone calls this."""
        self._leader.finish()

    @property
    def _leader(self) -> Coordinator:
        assert self._coordinator
        return self._coordinator

    def _make_coordinator(self) -> None:
        self._coordinator = Coordinator(self._context, self._completions)

    def _run(self, collect: Collect[T], occasions: list[Occasion], version: int, pause: Pause) -> T:
        generation, on_rank_0 = self._generation, self._collectives.run_on_rank_0
        sampled: dict[tuple[int, int], Tokens] = {}

        async def play(task: Task) -> Episode:
            recording = self._completions.recording(task, sampled[task.key])
            return task.episode(version, generation.setup, **recording)

        if samples := on_rank_0(lambda: self._leader.lacks_episodes(occasions)):
            generation.provide(version, pause)
        with generation.turn() if samples else nullcontext():
            if samples and not isinstance(generation, ConcurrentGeneration):
                # Stored episodes are sampled too, so that the others have the batches that they had the first time.
                tasks = list(chain(*self._context.tasks(occasions[0])))
                completions = generation.complete(version, list(map(self._completions.request, tasks)), pause)
                sampled |= {task.key: tokens for task, tokens in zip(tasks, completions, strict=True)}
            return on_rank_0(lambda: collect(self._leader, occasions, play, pause))
