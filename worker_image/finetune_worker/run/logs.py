"""The names of the files in logs/, and which of them are kept. The client imports this, so it stays free of torch."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

FOLDER = "logs"
# A bucket cannot append, so a part is written again whenever it grows. Small parts keep that cost linear.
PART_BYTES = 2**16
PARTS_OF_AN_ATTEMPT, PARTS_OF_EARLIER_ATTEMPTS = 32, 96
_NAME = re.compile(r"writer-(\d+)-attempt-(\d+)-rank-(\d+)-part-(\d+)\.log")


@dataclass(frozen=True, order=True)
class LogPart:
    """One file of a rank's log. The writer comes first, because a job that is created again counts attempts anew."""

    writer: int
    attempt: int
    rank: int
    part: int

    @classmethod
    def parse(cls, name: str) -> "LogPart | None":
        match = _NAME.fullmatch(name)
        return cls(*map(int, match.groups())) if match else None

    @property
    def name(self) -> str:
        return f"writer-{self.writer:06}-attempt-{self.attempt:06}-rank-{self.rank:05}-part-{self.part:06}.log"

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.name}"


def is_kept(part: int, newest: int) -> bool:
    """An attempt keeps the first part of a rank's log, which tells how it began, and the newest ones."""
    return part == 0 or newest - part < PARTS_OF_AN_ATTEMPT - 1


def expired(names: Iterable[str], first: LogPart) -> list[LogPart]:
    """Returns a rank's oldest parts, which have to go now that its log of another attempt begins with `first`."""
    parts = filter(None, map(LogPart.parse, names))
    return sorted(part for part in parts if part.rank == first.rank and part < first)[:-PARTS_OF_EARLIER_ATTEMPTS]
