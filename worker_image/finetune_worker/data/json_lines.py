"""Reads JSON Lines. Each row is parsed alone, so that none takes on another's keys or types."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from finetune_worker.data.rows import BadRow
from finetune_worker.errors import InvalidData, first_line


class TypedNumber(float):
    """A number that remembers how it was written, so that the answer 1.50 is not taught as 1.5."""

    text: str

    def __new__(cls, text: str) -> "TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


def read_lines(path: Path, shown_as: str) -> Iterator[tuple[int, str]]:
    # Undecodable bytes become lone surrogates here, so that `parse` can name their line.
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, line in enumerate(file, start=1):
            if "\0" in line or (number == 1 and not _is_unicode(line)):
                raise InvalidData(f"{shown_as}, line {number}: this is not UTF-8 text. Save it as JSON Lines in UTF-8.")
            if number == 1 and line.lstrip().startswith("["):
                raise InvalidData(f"{shown_as}, line 1: this is a JSON array. Save it as JSON Lines, one row a line.")
            if line.strip().strip(",; \t"):
                yield number, line.strip()


def parse(line: str) -> dict[str, Any]:
    if not _is_unicode(line):
        raise BadRow("the line has bytes that are not UTF-8")
    try:
        # Files joined with `cat` keep their byte-order marks.
        record = json.loads(line.removeprefix("\ufeff"), parse_float=TypedNumber, strict=False)
    except json.JSONDecodeError as error:
        raise BadRow(f"the line is not one JSON object ({error.msg}, column {error.colno})") from None
    except (ValueError, RecursionError) as error:
        raise BadRow(f"the line is beyond what JSON may hold here ({first_line(error):.80})") from None
    if not isinstance(record, dict):
        raise BadRow("the line is JSON, but not an object with named columns")
    if "\\ud" in line.lower() and not _is_unicode(json.dumps(record, ensure_ascii=False)):
        raise BadRow("the line has half of a \\u surrogate pair, which is no character")
    return record


def _is_unicode(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
