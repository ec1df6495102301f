"""compiled/, where attempts with `strategy.compile` leave files for later ones. Anything in it may be deleted.

Each kind of machine has an archive of the compiler's cache, and a note if compiled code has failed on it in mid-run.
"""

from contextlib import suppress

from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store

FOLDER = "compiled"


class CompiledFiles:
    def __init__(self, store: Store, fence: Fence, machine_key: str) -> None:
        self._store, self._fence = store, fence
        self._archive, self._failure = f"{FOLDER}/{machine_key}.zip", f"{FOLDER}/{machine_key}-failed.txt"
        self.archive_uri, self.failure_uri = store.uri(self._archive), store.uri(self._failure)

    def read_archive(self) -> bytes | None:
        return self._read(self._archive)

    def write_archive(self, archive: bytes) -> None:
        self._write(self._archive, archive)

    def read_failure(self) -> str | None:
        note = self._read(self._failure)
        return None if note is None else note.decode(errors="replace").strip()

    def write_failure(self, description: str) -> None:
        self._write(self._failure, f"{description}\n".encode(errors="replace"))

    def _read(self, name: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return self._store.read(name)
        return None

    def _write(self, name: str, content: bytes) -> None:
        self._fence.check()
        self._store.write(name, content)
