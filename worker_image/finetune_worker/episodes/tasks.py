"""The rows that a step or an evaluation runs episodes for."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from finetune_worker.common import seeds
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.formats.conversation import read_messages
from finetune_worker.data.rows import BadRow
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.rollout.generation import GenerationSetup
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
        if "row" not in source:
            source = _from_first_release(source, index)
        messages, tools = source.get("messages", []), source.get("tools")
        return cls(index, source["row"], source["where"], source["cells"], prompt.ids.tolist(), messages, tools)


def _from_first_release(source: dict[str, Any], index: int) -> dict[str, Any]:
    """That release stored neither a row's number nor its messages, and left a conversation's answer in its prompt."""
    prompt = source["cells"]["prompt"]
    messages = [{"role": "user", "content": prompt}]
    if isinstance(prompt, list):
        with suppress(BadRow):
            whole = read_messages(prompt, DataWarnings())
            asked = max((place for place, turn in enumerate(whole) if turn["role"] != "assistant"), default=-1) + 1
            messages, prompt = whole[:asked], prompt[: len(prompt) - len(whole) + asked]
    return source | {"row": index, "messages": messages, "cells": source["cells"] | {"prompt": prompt}}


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

    def episode(self, policy_step: int, setup: GenerationSetup, **outcome: Any) -> Episode:
        place = {"group": self.row.group, "row": self.row.number, "where": self.row.where}
        origin = {
            "policy_step": policy_step,
            "writer": setup.fence.writer,
            "sampler": setup.launch.spec.rollouts.engine,
        }
        return Episode.model_validate({**place, "generation": self.generation, **origin, **outcome})


def groups_of(occasion: Occasion, dataset: Dataset, indices: Sequence[int], size: int, seed: int) -> list[list[Task]]:
    # Every evaluation draws the same random numbers, so that its figures differ only by the policy.
    when = "eval" if occasion.is_evaluation else occasion.step
    return [
        [Task(occasion, row, number, seeds.derive("sample", seed, when, row.group, number)) for number in range(size)]
        for row in (TaskRow.of(dataset, index) for index in indices)
    ]
