"""The run folder's copy of the pictures and clips. One file has their bytes, and another says where each key's are.

A file for each would take millions of requests to a bucket. Each item's bytes are followed by its footprint, so that
its row can be tokenised again without decoding it.
"""

import io
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from finetune_worker.data.media.footprint import Footprint
from finetune_worker.storage.store import Store

if TYPE_CHECKING:
    import sqlite3

# The index is sorted by its keys, so that a rank can search it without reading it.
_ENTRY = np.dtype([("key", "S32"), ("start", "<i8"), ("size", "<i8"), ("footprint_size", "<i8")])
_ENTRIES_PER_WRITE = 4096


def file_names(key: str) -> tuple[str, str]:
    """Returns the names of the file with the bytes and of its index."""
    return f"data/{key}-media.bin", f"data/{key}-media-index.npy"


class MediaStore:
    """Any thread may read from it, and so may another process that has been sent it."""

    def __init__(self, store: Store, key: str) -> None:
        self._open(*map(store.local_path, file_names(key)))

    def _open(self, contents: Path, index: Path) -> None:
        self._paths, self._index = (contents, index), np.load(index, mmap_mode="r")

    def __getstate__(self) -> tuple[Path, Path]:
        return self._paths

    def __setstate__(self, paths: tuple[Path, Path]) -> None:
        self._open(*paths)

    def __len__(self) -> int:
        return len(self._index)

    def read(self, key: str) -> bytes:
        entry = self._entry(key)
        return self._read(entry["start"], entry["size"])

    def footprint(self, key: str) -> Footprint:
        entry = self._entry(key)
        return Footprint.from_bytes(self._read(entry["start"] + entry["size"], entry["footprint_size"]))

    def _entry(self, key: str) -> Any:
        position = np.searchsorted(self._index, np.array((key, 0, 0, 0), _ENTRY))
        if position == len(self) or (entry := self._index[position])["key"] != key.encode():
            raise KeyError(key)
        return entry

    def _read(self, start: int, size: int) -> bytes:
        with self._paths[0].open("rb") as file:
            file.seek(start)
            return file.read(size)


class MediaWriter:
    """Streams each distinct file to the run folder. It starts no file for data that has no media."""

    def __init__(self, store: Store, key: str, stack: ExitStack) -> None:
        self._store, self._names, self._stack = store, file_names(key), stack
        self._opened: tuple[BinaryIO, sqlite3.Connection] | None = None
        self.count = self._size = 0

    def add(self, item: Footprint, content: bytes) -> bool:
        """Returns whether the file is new."""
        file, entries = self._opened = self._opened or self._start()
        if entries.execute("SELECT 1 FROM entries WHERE key = ?", (item.key,)).fetchone():
            return False
        footprint = item.to_bytes()
        entries.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", (item.key, self._size, len(content), len(footprint)))
        file.write(content)
        file.write(footprint)
        self.count, self._size = self.count + 1, self._size + len(content) + len(footprint)
        return True

    def _start(self) -> tuple[BinaryIO, "sqlite3.Connection"]:
        import sqlite3

        # A database without a name lies in a temporary file, so the memory does not grow with the number of entries.
        entries = self._stack.enter_context(closing(sqlite3.connect("")))
        entries.execute("CREATE TABLE entries (key TEXT PRIMARY KEY, start INT, size INT, footprint INT) WITHOUT ROWID")
        return self._stack.enter_context(self._store.writing(self._names[0])), entries

    def write_index(self) -> None:
        if not self._opened:
            return
        fields = {"descr": _ENTRY.descr, "fortran_order": False, "shape": (self.count,)}
        np.lib.format.write_array_header_1_0(header := io.BytesIO(), fields)
        entries = self._opened[1].execute("SELECT * FROM entries ORDER BY key")
        with self._store.writing(self._names[1]) as file:
            file.write(header.getvalue())
            while some := entries.fetchmany(_ENTRIES_PER_WRITE):
                file.write(np.array(some, _ENTRY).tobytes())


@contextmanager
def writing_media(store: Store, key: str) -> Iterator[MediaWriter]:
    with ExitStack() as stack:
        yield (writer := MediaWriter(store, key, stack))
        writer.write_index()
