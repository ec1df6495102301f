"""history/, in which checkpoints share the lines of the metrics, so that no save writes them all again.

A checkpoint holds its last few lines itself, and its manifest lists the segments that have those before.
"""

import logging
from contextlib import suppress

from finetune_api.base import Document
from finetune_worker.run import metrics
from finetune_worker.run.checksums import checksum
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

FOLDER = "history"
# A segment has one of these numbers of lines. Each line is thus written three times at most, and a long run still has
# few segments to read.
_SEGMENT_LINES = (4096, 256, 16)


class Segment(Document):
    lines: int
    checksum: str

    @property
    def file(self) -> str:
        return f"{FOLDER}/{self.checksum}.jsonl"


class HistoryWriter:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored: set[str] = set()

    def write(self, history: bytes) -> tuple[list[Segment], bytes]:
        """Stores the segments that the folder lacks. Returns all the history's segments, and the lines after them."""
        lines, segments, start = history.splitlines(keepends=True), [], 0
        for count in _SEGMENT_LINES:
            # The last line is never in a segment, since its step may yet be evaluated.
            while start + count < len(lines):
                content = b"".join(lines[start : start + count])
                segments.append(segment := Segment(lines=count, checksum=checksum(content)))
                if segment.checksum not in self._stored and _read_segment(self._store, segment) is None:
                    self._store.write(segment.file, content)
                self._stored.add(segment.checksum)
                start += count
        return segments, b"".join(lines[start:])


def read_segments(store: Store, segments: list[Segment]) -> bytes:
    """Returns the segments' lines. Those of a damaged one come from metrics.jsonl, or are left out with a warning."""
    parts, start = [], 0
    for segment in segments:
        content = _read_segment(store, segment) or _from_metrics_file(store, segment, start)
        if not content:
            log.warning(
                "%s is missing or damaged, so the metrics lack %d steps. Training does not depend on them.",
                store.uri(segment.file),
                segment.lines,
            )
        parts.append(content or b"")
        start += segment.lines
    return b"".join(parts)


def _read_segment(store: Store, segment: Segment) -> bytes | None:
    with suppress(FileNotFoundError):
        if checksum(content := store.read(segment.file)) == segment.checksum:
            return content
    return None


def _from_metrics_file(store: Store, segment: Segment, start: int) -> bytes | None:
    content = b"".join(metrics.read_lines(store)[start : start + segment.lines])
    return content if checksum(content) == segment.checksum else None
