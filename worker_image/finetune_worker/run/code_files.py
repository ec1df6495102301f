"""code/, the run's own copy of the folder that code.path names."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import xxhash

from finetune_api import API_VERSION
from finetune_worker.common.errors import InvalidCode
from finetune_worker.run.checksums import checksum, verified, with_checksum
from finetune_worker.storage.bucket_store import SCHEME
from finetune_worker.storage.paths import Inputs
from finetune_worker.storage.store import Store

FOLDER = "code"
_INDEX = "code.json"
MAX_BYTES, MAX_FILES = 256 * 2**20, 10_000
# A folder that has one of these is a virtual environment or a run folder.
_FOREIGN_FOLDER_MARKS = ("pyvenv.cfg", "conda-meta/history", "run.json", "writers/1.json")
_OWN_FOLDER = "Keep the code in a folder of its own, and name that in code.path."


@dataclass(frozen=True)
class CodeFiles:
    # Each file's content, by its path in the folder.
    contents: dict[str, bytes]

    @property
    def checksums(self) -> dict[str, str]:
        return {name: checksum(content) for name, content in sorted(self.contents.items())}

    @property
    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(ascii(self.checksums).encode())

    @classmethod
    def from_source(cls, path: str, inputs: Inputs) -> "CodeFiles":
        location, contents, size = inputs.resolve(path), dict[str, bytes](), 0
        try:
            names = _in_bucket(path, inputs) if location.startswith(SCHEME) else names_of_code(Path(location))
            for name in names:
                file = inputs.file(f"{path.rstrip('/')}/{name}")
                size += file.stat().st_size
                if size > MAX_BYTES or len(contents) == MAX_FILES:
                    limit = f"{MAX_BYTES // 2**20} MiB or {MAX_FILES:,} files"
                    raise InvalidCode(f"code.path {path} has more than {limit}, such as {name}. {_OWN_FOLDER}")
                if not _is_job_file(name, content := file.read_bytes()):
                    contents[name] = content
        except (FileNotFoundError, NotADirectoryError):
            contents = {}
        except OSError as error:
            raise InvalidCode(f"code.path {path}: {error.filename} cannot be read: {error.strerror}.") from None
        if not contents:
            raise InvalidCode(f"code.path {path}: there is no folder with files (looked for {location}). Correct it.")
        return cls(contents)

    @classmethod
    def from_run(cls, store: Store, fingerprint: str) -> "CodeFiles | None":
        """Returns None unless the run folder has a whole copy with this fingerprint."""
        try:
            found = cls({name: store.read(f"{FOLDER}/{name}") for name in verified(store.read(_INDEX))["files"]})
        except (FileNotFoundError, ValueError):
            return None
        return found if found.fingerprint == fingerprint else None

    def write(self, store: Store) -> None:
        store.remove(FOLDER)
        for name, content in self.contents.items():
            store.write(f"{FOLDER}/{name}", content)
        store.write(_INDEX, with_checksum({"files": self.checksums}))

    def differences_from(self, store: Store) -> list[str]:
        """Names the files that are not the same in the run folder's copy, as far as its index tells."""
        try:
            stored = verified(store.read(_INDEX))["files"]
        except (FileNotFoundError, ValueError):
            return []
        return sorted({name for name, _ in stored.items() ^ self.checksums.items()})


def names_of_code(folder: Path) -> Iterator[str]:
    """Yields the paths in a folder that belong to the code. Hidden files, caches, environments and runs do not."""
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        here = Path(parent)
        folders[:] = sorted(name for name in folders if _is_wanted(name) and _is_own_folder(here / name))
        for file in (here / name for name in sorted(files) if _is_wanted(name)):
            if file.is_file():
                yield str(file.relative_to(folder))


def _in_bucket(path: str, inputs: Inputs) -> list[str]:
    names = [name for name in inputs.files_below(path) if all(map(_is_wanted, PurePosixPath(name).parts))]
    foreign = tuple(
        name.removesuffix(mark) for name in names for mark in _FOREIGN_FOLDER_MARKS if name.endswith(f"/{mark}")
    )
    return sorted(name for name in names if not name.startswith(foreign))


def _is_wanted(name: str) -> bool:
    return not name.startswith(".") and name not in ("__pycache__", "lost+found") and not name.endswith(".pyc")


def _is_own_folder(folder: Path) -> bool:
    leads_back = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
    return not leads_back and not any((folder / mark).exists() for mark in _FOREIGN_FOLDER_MARKS)


def _is_job_file(name: str, content: bytes) -> bool:
    """A job file beside the code is left out, or an edit of how the job runs would make it another run."""
    return name.endswith((".yaml", ".yml")) and API_VERSION.encode() in content


def _raise(error: OSError) -> None:
    raise error
