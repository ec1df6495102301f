"""The few operations that a run folder needs from its storage."""

import errno
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from finetune_worker.errors import StorageUnavailable


class Store:
    """A folder on a filesystem. A missing file raises FileNotFoundError, and any other fault StorageUnavailable."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def uri(self, name: str = "") -> str:
        return str(self._root / name)

    def local_path(self, name: str) -> Path:
        with self._faults(name) as path:
            return path

    def exists(self, name: str) -> bool:
        with self._faults(name) as path:
            return path.exists()

    def size(self, name: str) -> int:
        with self._faults(name) as path:
            return path.stat().st_size

    def names_in(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._faults(folder) as path:
            return sorted(child.name for child in path.iterdir())
        return []

    def read(self, name: str) -> bytes:
        with self._faults(name) as path:
            return path.read_bytes()

    def read_range(self, name: str, start: int, length: int) -> bytearray:
        """Shorter than asked for if the file is."""
        data = bytearray(length)
        with self._faults(name) as path, path.open("rb") as file:
            file.seek(start)
            del data[file.readinto(data) :]
        return data

    def write(self, name: str, data: bytes) -> None:
        with self.writing(name) as file:
            file.write(data)

    def create(self, name: str, data: bytes) -> None:
        """Like `write`, but raises FileExistsError if the file is there."""
        with self.writing(name, exclusive=True) as file:
            file.write(data)

    @contextmanager
    def writing(self, name: str, exclusive: bool = False) -> Iterator[BinaryIO]:
        """The file appears whole and on disk, or not at all."""
        with self._faults(name) as path:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.draft")
            try:
                with draft.open("wb") as file:
                    yield file
                    file.flush()
                    os.fsync(file.fileno())
                if exclusive:
                    _publish_exclusively(draft, path)
                else:
                    draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def append(self, name: str, data: bytes) -> None:
        with self._faults(name) as path, path.open("ab") as file:
            file.write(data)

    def remove(self, name: str) -> None:
        with suppress(FileNotFoundError), self._faults(name) as path:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()

    def remove_drafts(self, folder: str) -> None:
        """Clears what killed writers left."""
        for name in self.names_in(folder):
            if name.startswith(".") and name.endswith(".draft"):
                self.remove(str(Path(folder, name)))

    def _look_again(self, path: Path) -> None:
        """NFS remembers for up to a minute that a name was missing, unless the folders above it are opened."""
        for folder in reversed(path.parents[: len(path.parts) - len(self._root.parts) + 1]):
            with suppress(FileNotFoundError, PermissionError):
                os.close(os.open(folder, os.O_RDONLY))

    @contextmanager
    def _faults(self, name: str) -> Iterator[Path]:
        path = self._root / name
        try:
            if not path.exists():
                self._look_again(path)
            yield path
        except (FileNotFoundError, FileExistsError):
            raise
        except OSError as error:
            raise StorageUnavailable(
                f"{path} cannot be used: {error.strerror or error}. The job goes on when the storage works again."
            ) from None


def _publish_exclusively(draft: Path, path: Path) -> None:
    try:
        path.hardlink_to(draft)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # SMB and bucket mounts have no hard links. There the file is empty for a moment.
        path.touch(exist_ok=False)
        draft.replace(path)
