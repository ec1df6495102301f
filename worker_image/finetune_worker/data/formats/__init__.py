"""The formats of a row. Each module names its required COLUMNS and has a `read` that makes an Example."""

import importlib
from types import ModuleType
from typing import Any, get_args

from finetune_api.what import Source
from finetune_worker.data.cells import Cells
from finetune_worker.data.rows import BadRow, Example

_FORMATS: dict[str, ModuleType] = {
    name: importlib.import_module(f"{__name__}.{name.replace('-', '_')}")
    for name in get_args(Source.model_fields["format"].annotation)
    if name != "auto"
}


def read_example(record: dict[str, Any], source: Source) -> Example:
    cells = Cells(record, source.columns)
    candidates = _candidates(source)
    for module in candidates.values():
        if all(column in cells for column in module.COLUMNS):
            return module.read(cells)
    needs = "; ".join(
        f"{name} needs {' and '.join(repr(cells.their_name(column)) for column in module.COLUMNS)}"
        for name, module in candidates.items()
    )
    found = ", ".join(f"{name!r}{' (null)' * (value is None)}" for name, value in record.items()) or "none"
    raise BadRow(f"the row's columns are {found}, but {needs} (`columns` maps other names)")


def _candidates(source: Source) -> dict[str, ModuleType]:
    if source.format != "auto":
        return {source.format: _FORMATS[source.format]}
    # Mapping a format's columns says which format is meant, whatever else the row holds.
    named = {name: module for name, module in _FORMATS.items() if set(module.COLUMNS) & set(source.columns)}
    return named or _FORMATS
