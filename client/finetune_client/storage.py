"""A job's storage, and its run folder, as the client reaches them."""

import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from finetune_client.errors import FinetuneError, InvalidArgument, StorageError
from finetune_client.requirements import require_worker
from finetune_client.transfer.files import Files, FilesError, files_at

# This runs the `finetune` command of whichever release is installed.
FINETUNE = (
    "from importlib.metadata import entry_points; "
    "next(iter(entry_points(group='console_scripts', name='finetune'))).load()()"
)


class Storage:
    """Storage that this machine reaches by itself. Locations are absolute paths or URIs, as the workers see them."""

    def __init__(self, root: str, run_location: str) -> None:
        self.root, self.run_location = root.rstrip("/"), run_location

    def at(self, location: str) -> Files:
        return files_at(location)

    def is_this_machine(self, location: str) -> bool:
        """Whether a path means the same to the workers as it does here."""
        return "://" not in location

    def export(self, options: list[str], to: Path) -> Files | None:
        """Runs `finetune export`. It returns the files that it wrote elsewhere, or None if they are in `to`."""
        require_worker("Exporting a checkpoint")
        command = [sys.executable, "-P", "-c", FINETUNE, "export", self.run_location, "--to", str(to), *options]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        require_exported(done.returncode, done.stderr)
        return None


def require_exported(exit_code: int, output: str) -> None:
    if exit_code:
        # The last line has the command's own message, and libraries may have printed before it.
        message = (
            output.strip().rpartition("\n")[2] if exit_code > 0 else "The export was killed, as for lack of memory."
        )
        raise (InvalidArgument if exit_code == InvalidArgument.exit_code else FinetuneError)(message)


def run_location(spec: dict, root: str, namespace: str, name: str) -> str:
    """Returns where a job's run folder is. `root` stands for its claim."""
    uri = spec.get("storage", {}).get("uri")
    return f"{uri.rstrip('/')}/{namespace}/{name}" if uri else f"{root}/{name}"


@contextmanager
def explaining_storage_errors() -> Iterator[None]:
    try:
        yield
    except FilesError as error:
        raise StorageError(str(error)) from None
