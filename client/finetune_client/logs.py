"""Reads the ranks' logs from a run folder, which keeps them across preemptions and after the pods have gone."""

import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from finetune_api.terminal import printable
from finetune_client.run_folder import RunFolder
from finetune_worker.run.logs import FOLDER, LogPart

POLL_SECONDS = 1


class LogTail:
    """Remembers how much of each log file has been read, so that a new connection repeats no line."""

    def __init__(self) -> None:
        self._offsets: dict[str, int] = {}

    @property
    def is_empty(self) -> bool:
        return not self._offsets

    def new_lines(self, folder: RunFolder) -> Iterator[str]:
        for name, size in sorted(folder.sizes(FOLDER).items()):
            start = self._offsets.get(name, 0)
            # A rank removes its oldest parts.
            with suppress(FileNotFoundError):
                if LogPart.parse(name) and size > start:
                    content = folder.read_range(f"{FOLDER}/{name}", start, size - start)
                    self._offsets[name] = start + content.rfind(b"\n") + 1
                    yield from (printable(line.decode(errors="replace")) for line in content.split(b"\n")[:-1])

    def follow(self, folder: RunFolder, has_ended: Callable[[], bool]) -> Iterator[str]:
        while True:
            is_last = has_ended()
            yield from self.new_lines(folder)
            if is_last:
                return
            time.sleep(POLL_SECONDS)


class Logs:
    """A job's log. Iterating gives its lines without their ends, `str` gives all of it, and a notebook shows it."""

    def __init__(self, read: Callable[[], Iterator[str]]) -> None:
        self._read = read

    def __iter__(self) -> Iterator[str]:
        return self._read()

    def __str__(self) -> str:
        return "\n".join(self)

    def __contains__(self, text: str) -> bool:
        return text in str(self)

    def _ipython_display_(self) -> None:
        for line in self:
            print(line, flush=True)
