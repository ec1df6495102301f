"""metrics.jsonl, which has a line for each step. A resume rebuilds it from the lines that its checkpoint holds."""

import json
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, Self

from pydantic import ConfigDict, SerializerFunctionWrapHandler, model_serializer
from pydantic.alias_generators import to_camel

from finetune_api.base import Document
from finetune_worker.storage.store import Store

FILE = "metrics.jsonl"
# A store that cannot append rewrites the whole file. Its writes of steps are at least this far apart, and further as
# the file grows, so that the bytes written grow only with the run's length.
_PAUSE_SECONDS, _BYTES_PER_SECOND = 5, 50_000


class StepRecord(Document):
    """A line of the file. A method's figure needs a field here only if other code reads it by name."""

    model_config = ConfigDict(extra="allow")

    step: int
    loss: float
    # The norm is absent if fp16 overflowed and the update was skipped.
    grad_norm: float | None = None
    learning_rate: float
    tokens: int
    supervised_tokens: int
    # The count is over all ranks, without dummy micro-batches. The first release's lines do not have it.
    micro_batches: int | None = None
    # Whether every rank ran the step compiled. The first release's lines do not have it.
    compiled: bool | None = None
    attempt: int
    # Unlike `attempt`, the writer number does not start again when the job is created again.
    writer: int
    time: float
    seconds: float
    # Only dpo and kto have these.
    reward_margin: float | None = None
    reward_accuracy: float | None = None
    # Only grpo has these. `reward` is the mean of the weighted sum, and `rewards` has each reward's mean by its name.
    reward: float | None = None
    rewards: dict[str, float] | None = None
    completion_length: float | None = None
    kl: float | None = None
    failed_episodes: int | None = None
    # The most steps by which the policy that sampled one of the step's episodes lagged.
    staleness: int | None = None
    # The mean absolute difference between the sampler's log-probabilities and the trainer's.
    log_prob_gap: float | None = None
    eval_loss: float | None = None
    eval_accuracy: float | None = None
    eval_reward_margin: float | None = None
    eval_reward: float | None = None
    # The mean of each of evaluation.metrics, by its name.
    eval_metrics: dict[str, float] | None = None

    @classmethod
    def of(cls, figures: Mapping[str, Any]) -> Self:
        """Makes a record of figures that are named as in Python."""
        return cls.model_validate(_by_key(figures))

    def with_figures(self, figures: Mapping[str, Any]) -> Self:
        return self.model_validate(self.to_dict() | _by_key(figures))

    @model_serializer(mode="wrap")
    def _evaluation_last(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """An evaluated line has to begin as it did when its step was saved."""
        return dict(sorted(serialize(self).items(), key=lambda item: item[0].startswith("eval")))


def _by_key(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {to_camel(name): value for name, value in figures.items()}


def evaluated_steps(history: bytes) -> list[StepRecord]:
    return [StepRecord.model_validate_json(line) for line in history.splitlines() if b'"evalLoss"' in line]


def last_record(history: bytes | bytearray) -> StepRecord | None:
    return StepRecord.model_validate_json(history[history.rfind(b"\n", 0, -1) + 1 :]) if history else None


def read_lines(store: Store) -> list[bytes]:
    """Returns the file's lines with their ends. A kill can cut the last one short."""
    return store.read(FILE).splitlines(keepends=True) if store.exists(FILE) else []


def ends_whole(history: bytes) -> bool:
    try:
        return history.endswith(b"\n") and last_record(history) is not None
    except ValueError:
        return False


class MetricsFile:
    def __init__(self, store: Store, committed: bytes) -> None:
        self._store = store
        # The file has this many bytes of the history.
        self.held = 0
        self._written_at = -math.inf
        self.reached_step = last_step(store)
        if committed or store.exists(FILE):
            self.rewrite(committed)

    def is_due(self, has_evaluated: bool = False) -> bool:
        pause = max(0 if has_evaluated else _PAUSE_SECONDS, self.held / _BYTES_PER_SECOND)
        return self._store.appends_cheaply or time.monotonic() >= self._written_at + pause

    def catch_up(self, lines: bytearray) -> None:
        self._store.extend(FILE, lines, self.held)
        self.held, self._written_at = len(lines), time.monotonic()

    def rewrite(self, lines: bytes) -> None:
        self._store.write(FILE, lines)
        self.held = len(lines)


def last_step(store: Store) -> int:
    """Returns the last step that the file records, which may be later than any checkpoint."""
    for line in reversed(read_lines(store)):
        with suppress(ValueError, KeyError, TypeError):
            return json.loads(line)["step"]
    return 0
