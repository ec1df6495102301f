"""metrics.jsonl: a line for each step. Checkpoints hold the lines that are safe, and this file is rebuilt from them."""

import json
from contextlib import suppress

from finetune_api.base import Document
from finetune_worker.run_folder.store import Store

FILE = "metrics.jsonl"


class StepRecord(Document):
    step: int
    loss: float
    # Absent when fp16 overflowed, and the update was skipped.
    grad_norm: float | None = None
    learning_rate: float
    tokens: int
    supervised_tokens: int
    attempt: int
    # Unlike `attempt`, this does not start again when the job is created again.
    writer: int
    time: float
    seconds: float


class Metrics:
    def __init__(self, store: Store, committed: bytes) -> None:
        self._store = store
        self._lines = bytearray(committed)
        records = [StepRecord.model_validate_json(line) for line in committed.splitlines()]
        self.last = records[-1] if records else None
        self.kept_seconds = sum(record.seconds for record in records)
        self.reached_step = _last_step(store)
        if committed or store.exists(FILE):
            store.write(FILE, committed)

    def add(self, record: StepRecord) -> None:
        line = f"{record.to_json()}\n".encode()
        self._store.append(FILE, line)
        self._lines += line
        self.last = record
        self.kept_seconds += record.seconds

    def snapshot(self) -> bytes:
        return bytes(self._lines)


def _last_step(store: Store) -> int:
    for line in reversed(store.read(FILE).splitlines() if store.exists(FILE) else []):
        # A kill can cut the last line short.
        with suppress(ValueError, KeyError, TypeError):
            return json.loads(line)["step"]
    return 0
