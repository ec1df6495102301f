"""Reads a checkpoint's files and verifies them, as far as that needs no tensors."""

from dataclasses import dataclass
from typing import Protocol

from finetune_worker.run import metrics
from finetune_worker.run.checksums import checksum
from finetune_worker.run.history import read_segments
from finetune_worker.run.manifest import MANIFEST_FILE, CorruptCheckpoint, Manifest, StoredShard
from finetune_worker.storage.store import Store

_FP32_BYTES = 4


class Located(Protocol):
    @property
    def folder(self) -> str: ...


@dataclass(frozen=True)
class CopiedCheckpoint:
    """A checkpoint that another run has saved, and that this run keeps outside checkpoints/."""

    folder: str


class CheckpointFiles:
    """Any method may raise CorruptCheckpoint."""

    def __init__(self, store: Store, name: Located) -> None:
        self._store, self.folder = store, name.folder
        try:
            self.manifest = Manifest.decode(store.read(f"{self.folder}/{MANIFEST_FILE}"))
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{MANIFEST_FILE} is missing") from None

    def check_files(self) -> None:
        """Verifies each file's size and header, which reading the shards does not."""
        for file, stored in self.manifest.files.items():
            self.read_head(file)
            if (size := self._store.size(f"{self.folder}/{file}")) != stored.size:
                raise CorruptCheckpoint(f"{file} has {size} bytes instead of {stored.size}")

    def history(self) -> bytes:
        """The lines of metrics.jsonl up to the checkpoint's step, as they were when it was saved."""
        own = self.read_head(next(file for file in self.manifest.files if file.endswith(".jsonl")))
        return read_segments(self._store, self.manifest.history) + own

    def evaluated_history(self) -> bytes:
        """The same lines, with the step's evaluation if metrics.jsonl has it. A step is saved before that."""
        saved = self.history()
        known = b"".join(metrics.read_lines(self._store)[: saved.count(b"\n")])
        return known if known.startswith(saved.removesuffix(b"}\n")) and metrics.ends_whole(known) else saved

    def read_head(self, file: str) -> bytes:
        stored = self.manifest.files[file]
        return bytes(self._read(file, 0, stored.head_size, stored.head_checksum))

    def read_shard(self, stored: StoredShard) -> bytearray:
        return self._read(stored.file, stored.position, stored.elements * _FP32_BYTES, stored.checksum)

    def _read(self, file: str, start: int, length: int, expected: str) -> bytearray:
        try:
            data = self._store.read_range(f"{self.folder}/{file}", start, length)
        except FileNotFoundError:
            raise CorruptCheckpoint(f"{file} is missing") from None
        if len(data) < length:
            raise CorruptCheckpoint(f"{file} is cut short")
        if checksum(data) != expected:
            raise CorruptCheckpoint(f"{file} has a wrong checksum")
        return data
