"""The formats of a row.

Each module names its required COLUMNS, and has a `read` that makes an Example. ON_REQUEST names the columns that it
reads only if the source maps them.
"""

from types import ModuleType
from typing import Any

from finetune_api.what import Source
from finetune_worker.data.cells import Cells
from finetune_worker.data.formats import alpaca, messages, prompt_completion, sharegpt, text
from finetune_worker.data.remarks import Remarks
from finetune_worker.data.rows import BadRow, Example

# A row that fits several has the first.
_FORMATS: dict[str, ModuleType] = {
    "messages": messages,
    "prompt-completion": prompt_completion,
    "sharegpt": sharegpt,
    "alpaca": alpaca,
    "text": text,
}


def read_example(record: dict[str, Any], source: Source, remarks: Remarks) -> Example:
    cells = Cells(record, source.columns)
    candidates = _candidates(source)
    module = next((module for module in candidates.values() if all(map(cells.__contains__, module.COLUMNS))), None)
    # Many data sets have the whole row as text too. Training on that because a cell is missing would be a guess.
    is_guess = module is text and any(
        column in cells for other in candidates.values() if other is not text for column in other.COLUMNS
    )
    if module is None or is_guess:
        found = ", ".join(f"{name!r:.60}{' (null)' * (value is None)}" for name, value in list(record.items())[:20])
        hint = "`format: text` takes the text alone" if is_guess else "`columns` maps other names"
        raise BadRow(f"the row's columns are {found or 'none'}, but {needs(source)} ({hint})")
    for column in getattr(module, "ON_REQUEST", ()):
        if not cells.is_mapped(column) and any(key.strip().casefold() == column and record[key] for key in record):
            remarks.add(f"the column {column} is left out. To use it, set columns: {{{column}: {column}}}")
    return module.read(cells)


def columns_matched(names: list[str], source: Source) -> int:
    """How many columns the format has that a header with these names fits best. 0 if it fits none."""
    present = {name.casefold() for name in names}
    fits = (
        len(module.COLUMNS)
        for module in _candidates(source).values()
        if all(source.columns.get(column, column).strip().casefold() in present for column in module.COLUMNS)
    )
    return max(fits, default=0)


def needs(source: Source) -> str:
    return "; ".join(
        f"{name} needs {' and '.join(repr(source.columns.get(column, column)) for column in module.COLUMNS)}"
        for name, module in _candidates(source).items()
    )


def _candidates(source: Source) -> dict[str, ModuleType]:
    if source.format != "auto":
        return {source.format: _FORMATS[source.format]}
    # Mapping a format's columns says which format is meant, whatever else the row holds.
    named = {name: module for name, module in _FORMATS.items() if not source.columns.keys().isdisjoint(module.COLUMNS)}
    return named or _FORMATS
