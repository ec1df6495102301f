"""Tells whether the package's extra `worker` is installed."""

import importlib.util

from finetune_client.errors import InvalidArgument


def has_worker() -> bool:
    return all(map(importlib.util.find_spec, ("torch", "transformers", "peft", "pyarrow")))


def require_worker(task: str) -> None:
    if not has_worker():
        raise InvalidArgument(
            f"{task} needs the training libraries. Install finetune-operator with its extra: [worker]."
        )
