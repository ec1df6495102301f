"""Collects warnings about rows that were not refused, with the file and line that is being read."""

from collections import Counter
from collections.abc import Hashable

# In a warning's text, this placeholder stands for the number of times that the warning was given.
COUNT = "\0"


def place(file: str, line: int, item: int | None) -> str:
    return f"{file}, line {line}{f' (row {item})' if item else ''}"


class DataWarnings:
    """Counts each warning and remembers where it first arose.

    Warnings reach the job's events, so they must not quote a row's values.
    """

    def __init__(self) -> None:
        self.file, self.line = "", 0
        # The row's number in the file, which is set if the row shares its line with others.
        self.item: int | None = None
        # The row's number among all rows of its split's files, from 0, whether or not earlier ones were skipped.
        self.number = 0
        # What a reader has noted of earlier rows, for a warning that no single row gives cause for.
        self.seen: set[Hashable] = set()
        self._counts: Counter[str] = Counter()
        # For each warning, this has the place where it first arose, and its words there.
        self._first: dict[str, tuple[str, str]] = {}

    @property
    def where(self) -> str:
        return place(self.file, self.line, self.item)

    def add(self, warning: str, line: int | None = None, about: str | None = None) -> None:
        """Warnings that are `about` the same thing count as one, even if their words differ from row to row."""
        key = about or warning
        if key not in self._first:
            self._first[key] = f"{self.file}, line {line}" if line else self.where, warning
        self._counts[key] += 1

    def messages(self) -> list[str]:
        messages = []
        for key, count in self._counts.items():
            first, warning = self._first[key]
            where = f"{first}{f' and {count - 1:,} more' if count > 1 else ''}"
            messages.append(f"{where}: {warning.replace(COUNT, f'{count:,}')}.")
        return messages
