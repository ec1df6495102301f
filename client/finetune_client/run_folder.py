"""A run folder wherever it is, as a store that the worker's readers of run.json and the like can take."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, BinaryIO, NoReturn

from finetune_api.status import Status
from finetune_client.errors import FinetuneError, InvalidArgument
from finetune_client.transfer.files import Files
from finetune_worker.run import evaluations, metrics
from finetune_worker.storage.store import Store


class RunFolder(Store):
    appends_cheaply = False

    def __init__(self, files: Files, status: Status | None = None) -> None:
        """`status` is that of the job by whose name the folder was found."""
        super().__init__(None)
        self.files, self.status = files, status
        self.name = files.location.rpartition("/")[2]

    def metrics(self) -> list[dict[str, Any]]:
        with suppress(FileNotFoundError):
            return self._json_lines(metrics.FILE)
        return []

    def answers(self, step: int | None = None) -> list[dict[str, Any]]:
        """Returns the answers of that step's evaluation, or else of the latest."""
        matches = (re.fullmatch(r"step-(\d+)\.jsonl", name) for name in self.names_in(evaluations.FOLDER))
        steps = sorted(int(match[1]) for match in matches if match)
        if not steps:
            raise InvalidArgument(f"{self.uri()} has no answers: they come with each evaluation of evaluation.metrics.")
        if step is not None and step not in steps:
            listed = ", ".join(map(str, steps))
            raise InvalidArgument(f"--step {step}: {self.uri()} has the answers of these steps only: {listed}.")
        return self._json_lines(evaluations.answers_file(steps[-1] if step is None else step))

    def sizes(self, folder: str = "") -> dict[str, int]:
        return self.files.sizes(folder)

    def uri(self, name: str = "") -> str:
        return self.files.uri(name)

    def size(self, name: str) -> int:
        return self.files.size(name)

    def names_in(self, folder: str) -> list[str]:
        return self.files.names_in(folder)

    def read(self, name: str) -> bytes:
        return b"".join(self.files.read(name))

    def read_range(self, name: str, start: int, length: int) -> bytearray:
        return bytearray().join(self.files.read(name, start, length))

    @contextmanager
    def writing(self, name: str) -> Iterator[BinaryIO]:
        yield (content := io.BytesIO())
        self.files.write(name, [content.getvalue()], content.tell())

    def remove(self, name: str) -> None:
        self.files.remove(name)

    def _for_workers_only(self, *_: object, **__: object) -> NoReturn:
        raise io.UnsupportedOperation("Only a job's workers do this to its run folder.")

    local_path = create = extend = remove_drafts = _for_workers_only

    def _json_lines(self, name: str) -> list[dict[str, Any]]:
        # A running job may be in the middle of writing the last line.
        *lines, _ = self.read(name).split(b"\n")
        try:
            return [json.loads(line) for line in lines]
        except ValueError:
            raise FinetuneError(f"{self.uri(name)} is damaged: restore it, or run the job again.") from None
