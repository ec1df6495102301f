"""Reads and measures the pictures and clips of the next rows in threads, while a row is tokenised."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING

from finetune_worker.common.errors import DataChanged
from finetune_worker.common.processes import usable_cores
from finetune_worker.data.media.file_kinds import MAX_FILE_BYTES
from finetune_worker.data.media.footprint import Footprint, key_of
from finetune_worker.data.media.items import Media
from finetune_worker.data.rows import BadRow

if TYPE_CHECKING:
    from finetune_worker.data.media.processor import MediaProcessor
    from finetune_worker.data.media.store import MediaStore

# Threads also wait for storage, so there are a few on any machine. Each may hold a picture of half a gigabyte.
_FEWEST_THREADS, _MOST_THREADS = 2, 8
_REMEMBERED_FILES = 1024


@dataclass(frozen=True)
class LoadedMedia:
    media: Media
    # It is empty if the file cannot be read.
    key: str
    # It is None if the row's files together may be too large to hold.
    held: bytes | None
    footprint: Footprint | BadRow

    def content(self) -> bytes:
        if self.held is not None:
            return self.held
        with suppress(BadRow):
            if key_of(content := self.media.read()) == self.key:
                return content
        raise DataChanged(f"A row's {self.media.name} changed while it was read. The job goes on once it is stable.")

    def measured(self) -> Footprint:
        if isinstance(self.footprint, BadRow):
            raise self.footprint
        return self.footprint


def thread_count(processes: int = 1) -> int:
    """Returns how many threads decode in each of the processes that share this machine's cores."""
    return min(_MOST_THREADS, max(_FEWEST_THREADS, usable_cores() // processes))


@contextmanager
def media_threads() -> Iterator[ThreadPoolExecutor]:
    """It starts no thread until it is given work."""
    threads = ThreadPoolExecutor(thread_count(), "media")
    try:
        yield threads
    finally:
        threads.shutdown(cancel_futures=True)


def key_or_nothing(media: Media) -> str:
    try:
        return key_of(media.read())
    except BadRow:
        return ""


class MediaLoader:
    """Any thread may call it. It keeps a fault for the row's turn, so that the first bad row is the one reported."""

    def __init__(self, processor: "MediaProcessor | None", stored: "MediaStore | None" = None) -> None:
        """The items in `stored` have been measured with the same processor, and are not decoded again."""
        self._processor, self._stored = processor, stored
        # Rows that ask several questions about one picture come together, as a rule.
        self._recent: dict[tuple[str, str], Footprint] = {}

    def load(self, media: Media, items_in_row: int) -> LoadedMedia:
        key = ""
        try:
            if not self._processor:
                raise _text_only(media)
            key = key_of(content := media.read())
            held = content if len(content) * items_in_row <= MAX_FILE_BYTES else None
            return LoadedMedia(media, key, held, self._measure(self._processor, media, key, content))
        except BadRow as problem:
            private = ": ".join(filter(None, (repr(media.path) if key and media.path else "", problem.private)))
            # The error is made anew, since its traceback would keep the file's bytes alive.
            return LoadedMedia(media, key, None, BadRow(str(problem), private, problem.advice))

    def _measure(self, processor: "MediaProcessor", media: Media, key: str, content: bytes) -> Footprint:
        with suppress(KeyError):
            if self._stored and (stored := self._stored.footprint(key)).kind == media.kind:
                return stored
        if (known := self._recent.get((media.kind, key))) is None:
            if len(self._recent) >= _REMEMBERED_FILES:
                self._recent = {}
            known = self._recent[media.kind, key] = processor.measure(media.kind, content, media.name)
        return known


def _text_only(media: Media) -> BadRow:
    cure = "pictures, such as SmolVLM" if media.kind == "image" else "sound, or give this one model.audioEncoder"
    return BadRow(f"the row has {media.name}, but the model takes only text", advice=f"Use a model that takes {cure}")
