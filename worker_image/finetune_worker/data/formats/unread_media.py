"""Warns of a column that holds pictures, clips or video and that nothing reads, whatever it is called.

Such a column is never read on a guess, since a text may only say which scan or recording it is from.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from finetune_api.what import Source
from finetune_worker.data.columns import folded, is_empty, quote_name
from finetune_worker.data.formats import foreign_columns, media_cells, media_columns
from finetune_worker.data.media.file_kinds import NOUNS, FileKind
from finetune_worker.data.media.items import MediaKind
from finetune_worker.data.warnings import DataWarnings

# So many filled cells tell what a column holds. Looking at all would slow down a job of text.
_CELLS_PER_COLUMN = 100
# Each row may bring keys of its own.
_MAX_COLUMNS = 1000


class UnreadMedia:
    def __init__(self, source: Source, warnings: DataWarnings) -> None:
        self._format, self._warnings = source.format, warnings
        self._cells_seen: Counter[str] = Counter()
        self._settled: set[str] = set()

    def check(self, row: Mapping[str, Any], used: Collection[str], kinds: Collection[MediaKind]) -> None:
        """`used` has the folded names of the columns that were read, and `kinds` those of the media that they gave."""
        # `format: text` asks for the text alone, and an agent may do anything with its columns.
        if self._format in ("text", "task") or len(self._cells_seen) > _MAX_COLUMNS:
            return
        for name, cell in row.items():
            if name not in self._settled and (key := folded(name)) not in used and key not in foreign_columns.NAMES:
                with suppress(RecursionError):
                    self._check_cell(name, cell, kinds)

    def _check_cell(self, name: str, cell: object, kinds: Collection[MediaKind]) -> None:
        if is_empty(cell):
            return
        kind = _kind_of(name, cell)
        # Beside a row's file, another column with a path as a rule only names that file again.
        if kind in kinds and isinstance(cell, str) and not name[-1:].isdigit():
            return
        self._cells_seen[name] += 1
        if kind or self._cells_seen[name] == _CELLS_PER_COLUMN:
            self._settled.add(name)
        if kind:
            self._warnings.add(self._warning(name, kind, kind in kinds))

    def _warning(self, name: str, kind: FileKind, has_others: bool) -> str:
        shown = name if re.fullmatch(r"[\w-]{1,40}", name) else quote_name(name)
        if self._format == "prompt":
            return f"the model does not get the column {shown}, because this method takes only text"
        if kind == "video":
            return f"the column {shown} is left out, since video is not trained"
        cure = f"list them with the others in a column {kind}s" if has_others else f"set columns: {{{kind}: {shown}}}"
        return f"the column {shown} is left out. To train on its {NOUNS[kind]}s, {cure}"


def _kind_of(name: str, cell: object) -> FileKind | None:
    if (by_name := media_columns.OTHER_NAMES.get(folded(name))) and media_columns.may_be_file(cell):
        return by_name
    # This ends Australia's addresses far more often than the name of a clip in Sun's format.
    if isinstance(cell, str) and folded(cell).endswith(".au"):
        return None
    return media_cells.kind_of_cell(cell)
