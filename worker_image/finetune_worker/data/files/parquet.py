"""Reads Parquet. A row's number, counted from 1, stands for its line in messages."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from finetune_api.what import Source
from finetune_worker.data import column_use, formats
from finetune_worker.data.decoders.process import OverLimit, Undecodable
from finetune_worker.data.files.opening import OpenFile
from finetune_worker.data.files.records import BadFile, Record, over_memory
from finetune_worker.data.formats import media_columns
from finetune_worker.data.formats.unread_media import UnreadMedia
from finetune_worker.data.row_size import MAX_ROW_CHARACTERS, MAX_ROW_WITH_MEDIA, too_large
from finetune_worker.data.rows import BadRow
from finetune_worker.data.warnings import DataWarnings

SUFFIXES = (".parquet",)

# A few bytes can stand for any number of equal rows. Real rows repeat too, so each byte of the file allows some more.
MAX_ROWS, ROWS_PER_BYTE = 2**20, 100
MAX_DECODED_BYTES, DECODED_PER_BYTE = 2**28, 10_000
_ROWS_PER_BATCH, _ROWS_WITH_FILES = 64, 8
# Of a column that is not read, so many rows are looked at for pictures and clips, if its type could hold one.
_SAMPLED_ROWS, _MAY_HOLD_FILE = 16, re.compile("string|binary|sampling_rate")
_REPEATS = "Save each row once, and set the source's `repeat`."


def read(file: OpenFile, source: Source, warnings: DataWarnings) -> Iterator[Record]:
    import pyarrow as pa  # The other file types are read without the worker's extra.

    line = 0
    try:
        with file.unpacked() as path:
            for line, row in enumerate(_rows(file, path, source, warnings), start=1):
                yield Record(line, row)
    except OverLimit:
        advice = "Shorten the rows that are too large, or save the file with smaller row groups."
        raise BadFile(line + 1, f"{over_memory(file.memory)}. {advice}") from None
    except (Undecodable, pa.ArrowException, OverflowError, ValueError) as error:
        cause = error if isinstance(error, Undecodable) else type(error).__name__
        problem = f"this is not a Parquet file, or it is damaged or cut short ({cause}). Save it again."
        raise BadFile(line + 1, problem) from None


def _rows(file: OpenFile, path: Path, source: Source, warnings: DataWarnings) -> Iterator[dict[str, Any] | BadRow]:
    # The process that ranks are forked from should not load Arrow's Parquet reader.
    from finetune_worker.data.decoders import parquet_batches
    from finetune_worker.data.files.parquet_cells import batch_rows

    size = file.path.stat().st_size
    if (count := sum(file.decode(parquet_batches.row_counts, path))) > MAX_ROWS + ROWS_PER_BYTE * size:
        raise BadFile(1, f"the file has {count:,} rows in only {size:,} bytes. {_REPEATS}")
    columns = list(file.decode(parquet_batches.columns, path))
    names = [name for name, _ in columns]
    # Other columns may be large. Their names are enough to explain a refusal. Reward functions get all but binary ones.
    needed, for_functions = column_use.read_among(names, source), formats.goes_to_functions(source)
    wanted = [name for name, kind in columns if name in needed or (for_functions and "binary" not in kind)]
    media = [name for name in wanted if column_use.holds_media(name, source)]
    has_files = any(
        "binary" in kind and (name in media or "struct" in kind) for name, kind in columns if name in wanted
    )
    limits = parquet_batches.Limits(MAX_ROW_CHARACTERS, MAX_ROW_WITH_MEDIA)
    probed = [name for name in names if name not in wanted and column_use.is_media(name)]
    if twice := [name for name, count in Counter([*wanted, *probed]).items() if count > 1]:
        raise BadFile(1, f"the file has the column {twice[0]!r} twice. Rename one.")
    unread_media, kinds = UnreadMedia(source, warnings), media_columns.kinds_among(wanted, source)
    for line, cells in _sample(file, path, columns, without={*wanted, *probed}):
        warnings.line, warnings.item = line, None
        unread_media.check(cells, (), kinds)
    unread, done, decoded = dict.fromkeys(names, NotImplemented), 0, 0
    # Rows that are too large to decode together may still be read, or refused and skipped, one at a time.
    for at_once in (_ROWS_WITH_FILES if has_files else _ROWS_PER_BATCH, 1):
        try:
            for batch in file.decode(parquet_batches.batches, path, wanted, probed, limits, done, at_once):
                decoded += len(batch) if batch else MAX_ROW_CHARACTERS
                if decoded > MAX_DECODED_BYTES + DECODED_PER_BYTE * size:
                    problem = f"the file unpacks to more than {DECODED_PER_BYTE:,} times its size"
                    raise BadFile(done + 1, f"{problem}. {_REPEATS}")
                for row in (
                    batch_rows(batch, wanted, probed, media, unread) if batch else [BadRow(too_large(has_files))]
                ):
                    done += 1
                    yield row
            return
        except OverLimit:
            if at_once == 1:
                raise


def _sample(
    file: OpenFile, path: Path, columns: list[tuple[str, str]], without: set[str]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yields the first rows' numbers and cells. The job does not need these columns, so no fault of theirs stops it."""
    import pyarrow as pa

    from finetune_worker.data.decoders import parquet_batches
    from finetune_worker.data.files.parquet_cells import batch_rows

    without = without | {name for name, count in Counter(name for name, _ in columns).items() if count > 1}
    if not (names := [name for name, kind in columns if name not in without and _MAY_HOLD_FILE.search(kind)]):
        return
    limits = parquet_batches.Limits(MAX_ROW_CHARACTERS, MAX_ROW_WITH_MEDIA)
    with suppress(OverLimit, Undecodable, pa.ArrowException, OverflowError, ValueError):
        for line, batch in enumerate(file.decode(parquet_batches.first_rows, path, names, limits, _SAMPLED_ROWS), 1):
            rows = batch_rows(batch, names, [], names, {}) if batch else ()
            yield from ((line, row) for row in rows if isinstance(row, dict))
