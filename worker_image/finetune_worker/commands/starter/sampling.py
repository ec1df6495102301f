"""Reads the first rows of a source with all their columns, whatever those are called."""

import json
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from typing import Any

from finetune_api.what import Source
from finetune_worker.common.errors import InvalidData
from finetune_worker.data import files
from finetune_worker.data.decoders.process import Decoder
from finetune_worker.data.discovery import FoundSource, explaining_os_errors
from finetune_worker.data.files.header import NoHeader
from finetune_worker.data.rows import BadRow
from finetune_worker.data.sources import no_rows, refusal
from finetune_worker.data.warnings import DataWarnings

Cells = dict[str, Any]

_ROWS, _CHARACTERS = 1000, 2**22
_NO_SUCH_COLUMN = "\0"


def records(found: FoundSource, warnings: DataWarnings) -> Iterator[Cells | BadRow]:
    """Yields the columns of each of the source's rows, and keeps `warnings` at that row's place."""
    with Decoder() as decoder:
        for file in found.files:
            rows = files.read(file, found.source, warnings, decoder)
            with explaining_os_errors(file.name, found.field), closing(rows):
                for record in rows:
                    warnings.line, warnings.item = record.line, record.item
                    yield record.columns


def sample(found: FoundSource) -> list[Cells]:
    # The format `prompt` reads every column. No table has this one, so the reader says what the header is instead.
    asking = found.source.model_copy(update={"format": "prompt", "columns": {"prompt": _NO_SUCH_COLUMN}})
    try:
        return _first_rows(found, asking)
    except InvalidData as error:
        if not isinstance(unknown := error.__cause__, NoHeader):
            raise
        names = [name for name in unknown.names if name and unknown.names.count(name) == 1]
        template = "".join(f"{{{{ {cell_in_jinja(name)} }}}}" for name in names)
        return _first_rows(found, asking.model_copy(update={"columns": {}, "templates": {"prompt": template}}))


def cell_in_jinja(name: str) -> str:
    return f"row[{json.dumps(name, ensure_ascii=False)}]"


def _first_rows(found: FoundSource, source: Source) -> list[Cells]:
    rows: list[Cells] = []
    warnings, size, first_refusal = DataWarnings(), 0, None
    try:
        for count, cells in enumerate(records(replace(found, source=source), warnings), start=1):
            if isinstance(cells, BadRow):
                first_refusal = first_refusal or refusal(warnings.where, cells)
            else:
                rows.append(cells)
            if count == _ROWS or (size := size + len(str(cells))) > _CHARACTERS:
                break
    except InvalidData:
        # Whether a later file's header or a later line is a fault depends on the columns that are chosen.
        if not rows:
            raise
    if not rows:
        raise first_refusal or no_rows(found)
    return rows
