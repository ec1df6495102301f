"""samples/, which shows a few completions with their rewards as plain JSON Lines."""

import json
from collections.abc import Sequence

from finetune_worker.episodes.tasks import Task
from finetune_worker.run.episodes import Episode
from finetune_worker.storage.store import Store

EVERY_STEPS, _PROMPTS, _COMPLETIONS = 10, 2, 4


def write_samples(store: Store, step: int, tasks: Sequence[list[Task]], groups: Sequence[list[Episode]]) -> None:
    samples = (
        {
            "row": episode.where,
            "prompt": own[0].row.columns.get("prompt", episode.messages[: episode.prompt_length]),
            "completion": episode.completion,
            "rewards": episode.rewards,
        }
        for own, group in zip(tasks[:_PROMPTS], groups, strict=False)
        for episode in group[:_COMPLETIONS]
        if not episode.failure
    )
    text = "".join(f"{json.dumps(sample, ensure_ascii=False)}\n" for sample in samples)
    store.write(f"samples/step-{step:08}.jsonl", text.encode(errors="replace"))
