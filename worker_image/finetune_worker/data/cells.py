"""Looks up a row's cells by our names."""

from collections.abc import Mapping
from typing import Any

from finetune_worker.data.json_lines import TypedNumber
from finetune_worker.data.rows import BadRow


class Cells:
    """Names match in any letter case, unless one matches exactly. A null cell counts as absent."""

    def __init__(self, record: Mapping[str, Any], columns: Mapping[str, str]) -> None:
        self._record, self._columns = record, columns

    def their_name(self, column: str) -> str:
        return self._columns.get(column, column)

    def get(self, column: str) -> Any:
        name = self.their_name(column)
        if name in self._record:
            return self._record[name]
        matches = [key for key in self._record if key.strip().casefold() == name.casefold()]
        if len(matches) > 1:
            raise BadRow(f"both {matches[0]!r} and {matches[1]!r} could be the column {name!r}")
        return self._record[matches[0]] if matches else None

    def __contains__(self, column: str) -> bool:
        return self.get(column) is not None


def as_text(value: object, what: str) -> str:
    match value:
        case str():
            return value
        case TypedNumber():
            return value.text
        case bool():
            return str(value).lower()
        case int():
            return str(value)
    kinds = {list: "a list", dict: "an object", float: "a number that is not finite"}
    raise BadRow(f"{what} should be text, not {kinds.get(type(value), 'null')}")
