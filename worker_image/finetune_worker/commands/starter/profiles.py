"""Describes each column of some rows by its name and its values."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from finetune_worker.commands.starter.sampling import Cells
from finetune_worker.data import embedded
from finetune_worker.data.columns import as_number, as_truth, folded
from finetune_worker.data.formats.unpaired import as_label

# These names say that a column is about a row, and no part of it.
_BOOKKEEPING = re.compile(
    r"\b(id|idx|uid|uuid|guid|key|index|no|nr|unnamed|date|time|timestamp|created|updated|url|link|hash|split|"
    r"licen[cs]e|author|meta|metadata|version|lang|language|model|file|filename|path)\b"
)
_DATE_OR_CODE = re.compile(r"\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}([ T].{0,30})?|\w+://\S+|\S+@\S+|[-\w#]*\d[-\w]*")
_MAX_DEPTH, _MOST_LABELS, _LONGEST_LABEL = 3, 200, 60


@dataclass(frozen=True)
class Profile:
    # The name reaches into a cell with dots, if the column is nested.
    name: str
    # The values that are not null or blank.
    values: list[Any]
    is_nested: bool

    @cached_property
    def words(self) -> str:
        """The name's words in lower case, as in `ticket text` for TicketText."""
        return " ".join(re.findall(r"[^\W_]+", folded(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", self.name))))

    @cached_property
    def length(self) -> float:
        return sum(len(str(value)) for value in self.values) / len(self.values)

    @cached_property
    def distinct(self) -> int:
        return len(set(map(str, self.values)))

    @property
    def has_turns(self) -> bool:
        return _mostly([_are_turns(value) for value in self.values])

    @property
    def has_structure(self) -> bool:
        return not self.has_turns and any(isinstance(value, dict | list) for value in self.values)

    @property
    def is_numeric(self) -> bool:
        return _mostly([as_number(value) is not None and as_truth(value) is None for value in self.values])

    @property
    def is_label(self) -> bool:
        repeats = 1 < self.distinct <= min(_MOST_LABELS, len(self.values) * 2 / 3)
        return repeats and self.length <= _LONGEST_LABEL and not self.has_structure

    @property
    def has_thumbs_up_and_down(self) -> bool:
        labels = list(map(as_label, self.values))
        return {True, False} <= set(labels) and _mostly([label is not None for label in labels])

    @cached_property
    def is_named_as_bookkeeping(self) -> bool:
        is_prose = not self.is_label and _mostly([len(str(value).split(maxsplit=4)) > 3 for value in self.values])
        return bool(_BOOKKEEPING.search(self.words)) and (not is_prose or self.has_structure)

    @property
    def is_bookkeeping(self) -> bool:
        is_code = _mostly([bool(_DATE_OR_CODE.fullmatch(str(value)[:200])) for value in self.values])
        is_dated = is_code and any(mark in str(self.values[0]) for mark in "-/")
        return self.is_named_as_bookkeeping or (is_code and (is_dated or not self.is_label))

    def rank_in(self, names: Sequence[str]) -> int | None:
        """Returns the place of the column's name among these, with a name that only has one as a word after all."""
        if self.words in names:
            return names.index(self.words)
        if self.is_named_as_bookkeeping:
            return None
        words = [word for word in self.words.split() if len(word) > 1]
        return next((len(names) + rank for rank, name in enumerate(names) if name in words), None)


def profiles_of(rows: list[Cells]) -> list[Profile]:
    """Describes the columns that many rows have, in the file's order, and after each the columns that are inside it."""
    values: dict[tuple[str, ...], list[Any]] = {}
    for row in rows:
        for path, value in _cells(row, ()):
            values.setdefault(path, []).append(value)
    return [
        Profile(".".join(path), found, is_nested=len(path) > 1)
        for path, found in values.items()
        if len(found) >= len(rows) / 4
    ]


def _cells(cell: dict[str, Any], path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    for name, value in cell.items():
        if not name or value is None or value is NotImplemented or (isinstance(value, str) and not value.strip()):
            continue
        yield (*path, name), (value := embedded.turns_or_text(value))
        if len(path) < _MAX_DEPTH and not _are_turns(value):
            # A logged response has its message in the first of its choices.
            inner = {"0": value[0]} if name == "choices" and isinstance(value, list) and value else value
            yield from _cells(inner, (*path, name)) if isinstance(inner, dict) else ()


def _are_turns(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return bool(items) and all(map(embedded.is_turn, items))


def _mostly(truths: list[bool]) -> bool:
    return sum(truths) >= 0.9 * len(truths)
