"""What stands in for the API server on this machine: a folder of files for each job, in <storage>/.jobs."""

import fcntl
import json
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO, Any

from finetune_api.status import Status
from finetune_operator.lifecycle.decision import Event
from finetune_operator.manifests import Manifest

FOLDER = ".jobs"
# The job's relative paths start from the folder that this annotation names.
INPUTS_ANNOTATION = "finetune.dev/inputs"


@dataclass(frozen=True)
class Record:
    """Clients write the job, and only its runner writes the status, the events and the output."""

    folder: Path

    @property
    def storage(self) -> Path:
        return self.folder.parents[1]

    @property
    def output(self) -> Path:
        return self.folder / "output.log"

    def read(self) -> Manifest | None:
        """Returns the job with its status."""
        with suppress(FileNotFoundError, NotADirectoryError):
            manifest = json.loads((self.folder / "job.json").read_bytes())
            with suppress(FileNotFoundError):
                manifest["status"] = json.loads((self.folder / "status.json").read_bytes())
            return manifest
        return None

    def write(self, manifest: Manifest) -> None:
        self._replace("job.json", {key: value for key, value in manifest.items() if key != "status"})

    def write_status(self, status: Status) -> None:
        self._replace("status.json", status.to_dict())

    def add_event(self, event: Event) -> None:
        with (self.folder / "events.jsonl").open("a", encoding="utf-8") as file:
            file.write(f"{json.dumps(asdict(event))}\n")

    def events(self) -> list[Event]:
        with suppress(FileNotFoundError):
            *lines, _ = (self.folder / "events.jsonl").read_bytes().split(b"\n")
            return [Event(**json.loads(line)) for line in lines]
        return []

    @contextmanager
    def locked(self, name: str, kind: int = fcntl.LOCK_EX) -> Iterator[IO[bytes]]:
        """The kernel releases a lock when the last process that has its file open has gone, however that went.

        Each runner shares `alive` from before it starts. One of them at a time has `turn`.
        """
        with (self.folder / f"{name}.lock").open("ab") as file:
            fcntl.flock(file, kind)
            yield file

    @property
    def has_runner(self) -> bool:
        try:
            with suppress(FileNotFoundError), self.locked("alive", fcntl.LOCK_EX | fcntl.LOCK_NB):
                pass
        except BlockingIOError:
            return True
        return False

    def _replace(self, name: str, content: Any) -> None:
        draft = self.folder / f".{name}.{uuid.uuid4().hex[:8]}"
        # A job's workers.env may hold secrets.
        with open(draft, "w", encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
            json.dump(content, file, indent=2)
        draft.replace(self.folder / name)
