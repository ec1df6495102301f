"""The rows that a step or an evaluation runs episodes for."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from finetune_worker.common import seeds
from finetune_worker.data.dataset import Dataset
from finetune_worker.run.episodes import Episode, Occasion


@dataclass(frozen=True)
class TaskRow:
    # The row's index in the tokenised data, its number in the files, and its file and line.
    group: int
    number: int
    where: str
    columns: dict[str, Any]
    # Without an agent: the prompt's tokens, and the messages that they were rendered from.
    prompt_ids: list[int]
    messages: list[dict[str, Any]]
    tools: list[Any] | None

    @classmethod
    def of(cls, dataset: Dataset, index: int) -> "TaskRow":
        (prompt,) = dataset[index]
        source = json.loads(prompt.source)
        # The first release stored neither a row's number nor its messages.
        given = source["cells"].get("prompt")
        is_chat = isinstance(given, list) and all(isinstance(message, dict) for message in given)
        messages = source.get("messages", given if is_chat else [{"role": "user", "content": given}])
        number, ids = source.get("row", index), prompt.ids.tolist()
        return cls(index, number, source["where"], source["cells"], ids, messages, source.get("tools"))


@dataclass(frozen=True)
class Task:
    """One episode that is wanted."""

    occasion: Occasion
    row: TaskRow
    generation: int
    seed: int

    @property
    def key(self) -> tuple[int, int]:
        return self.row.group, self.generation

    def episode(self, policy_step: int, writer: int, **outcome: Any) -> Episode:
        place = {"group": self.row.group, "row": self.row.number, "where": self.row.where}
        return Episode(**place, generation=self.generation, policy_step=policy_step, writer=writer, **outcome)


def groups_of(occasion: Occasion, dataset: Dataset, indices: Sequence[int], size: int, seed: int) -> list[list[Task]]:
    # Every evaluation draws the same random numbers, so that its figures differ only by the policy.
    when = "eval" if occasion.is_evaluation else occasion.step
    return [
        [Task(occasion, row, number, seeds.derive("sample", seed, when, row.group, number)) for number in range(size)]
        for row in (TaskRow.of(dataset, index) for index in indices)
    ]
