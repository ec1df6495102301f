"""The store for a run folder on a filesystem."""

import errno
import io
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, TypeVar, cast

from finetune_worker.common.errors import StorageUnavailable
from finetune_worker.storage.advice import storage_advice
from finetune_worker.storage.retry import RetryPolicy
from finetune_worker.storage.store import Store

T = TypeVar("T")

# NFS keeps a removed file under a name that starts so, for as long as a process of this node has it open.
_REMOVED_BUT_OPEN = ".nfs"


class _RetryingFile(io.RawIOBase):
    """A file that retries its writes. It has no buffer, so a write to a full disk resumes at the exact byte."""

    def __init__(self, write_some: Callable[[memoryview], int]) -> None:
        self._write_some = write_some

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        whole = left = memoryview(data).cast("B")
        while left:
            left = left[self._write_some(left) :]
        return len(whole)


class FolderStore(Store):
    appends_cheaply = True

    def __init__(self, root: Path, retry_policy: RetryPolicy | None = None) -> None:
        super().__init__(retry_policy)
        self._root = root

    def uri(self, name: str = "") -> str:
        return str(self._root / name)

    def local_path(self, name: str) -> Path:
        return self._retry(name, lambda path: path)

    def size(self, name: str) -> int:
        return self._retry(name, lambda path: path.stat().st_size)

    def names_in(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError):
            names = self._retry(folder, os.listdir)
            return sorted(name for name in names if not name.startswith(_REMOVED_BUT_OPEN))
        return []

    def read(self, name: str) -> bytes:
        return self._retry(name, Path.read_bytes)

    def read_range(self, name: str, start: int, length: int) -> bytearray:
        def read(path: Path) -> bytearray:
            data = bytearray(length)
            with path.open("rb") as file:
                file.seek(start)
                del data[file.readinto(data) :]
            return data

        return self._retry(name, read)

    def writing(self, name: str) -> AbstractContextManager[BinaryIO]:
        return self._drafting(name, Path.replace)

    def create(self, name: str, data: bytes) -> None:
        with self._drafting(name, _publish_exclusively) as file:
            file.write(data)

    def extend(self, name: str, content: bytes | bytearray, held: int) -> None:
        with self._translating_errors(name), self._retry(name, lambda path: path.open("ab", buffering=0)) as file:
            self._retrying(name, file).write(content[held:])

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError):
            self._retry(name, lambda path: _remove_folder(path) if path.is_dir() else path.unlink())

    def remove_drafts(self, folder: str) -> None:
        for name in self.names_in(folder):
            if name.startswith(".") and name.endswith(".draft"):
                self.remove(str(Path(folder, name)))

    @contextmanager
    def _drafting(self, name: str, publish: Callable[[Path, Path], object]) -> Iterator[BinaryIO]:
        """Writes to a draft, which is a hidden temporary file, and then has `publish` give it its name atomically."""
        draft = (self._root / name).with_name(f".{Path(name).name}.{uuid.uuid4().hex[:8]}.draft")

        def begin(path: Path) -> io.FileIO:
            path.parent.mkdir(parents=True, exist_ok=True)
            return draft.open("wb", buffering=0)

        with self._translating_errors(name):
            try:
                with self._retry(name, begin) as file:
                    yield self._retrying(name, file)
                    # A failed fsync is never retried, because the kernel has dropped the data by then.
                    os.fsync(file.fileno())
                self._retry(name, partial(publish, draft))
            finally:
                draft.unlink(missing_ok=True)

    def _retrying(self, name: str, file: io.FileIO) -> BinaryIO:
        def write_some(data: memoryview) -> int:
            with self._translating_errors(name):
                return file.write(data)

        return cast(BinaryIO, _RetryingFile(lambda data: self.retry_policy.retry(partial(write_some, data))))

    def _retry(self, name: str, operation: Callable[[Path], T]) -> T:
        def once() -> T:
            path = self._root / name
            with self._translating_errors(name):
                self._refresh_nfs_cache(path)
                return operation(path)

        return self.retry_policy.retry(once)

    def _refresh_nfs_cache(self, path: Path) -> None:
        """Opens the folders above a path, so that what another node has created, replaced or removed there shows.

        Otherwise NFS remembers for up to a minute that a name was missing, or which file it stood for.
        """
        for folder in reversed(path.parents[: len(path.parts) - len(self._root.parts) + 1]):
            with suppress(FileNotFoundError, PermissionError):
                os.close(os.open(folder, os.O_RDONLY))

    @contextmanager
    def _translating_errors(self, name: str) -> Iterator[None]:
        try:
            yield
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError as error:
            problem = f"{self.uri(name)} cannot be used: {error.strerror or error}."
            raise StorageUnavailable(f"{problem} {storage_advice(error, self._root / name)}") from None


def _remove_folder(folder: Path) -> None:
    """On NFS, a file that is still open keeps its folder in being. That is no reason for training to wait."""
    try:
        shutil.rmtree(folder)
    except OSError as error:
        if error.errno not in (errno.EBUSY, errno.ENOTEMPTY):
            raise
        shutil.rmtree(folder, ignore_errors=True)
        if any(not name.startswith(_REMOVED_BUT_OPEN) for _, _, names in os.walk(folder) for name in names):
            raise


def _publish_exclusively(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # SMB and bucket mounts have no hard links. There the file is empty for a moment.
        path.touch(exist_ok=False)
        draft.replace(path)
