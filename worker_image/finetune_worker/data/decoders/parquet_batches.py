"""Decodes a Parquet file into batches that are small enough to turn into Python's values."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import compute, parquet

# JSON needs this many characters for an object with one key, besides the value.
_STRUCT_SIZE = len('{"k":}')
# A character has at most this many.
_BYTES_PER_CHARACTER = 4


class Limits(NamedTuple):
    characters: int
    # A row may have this many bytes in all, if most are of files inside it.
    bytes_with_files: int


def columns(path: Path) -> Iterator[tuple[str, str]]:
    """Yields each column's name and type."""
    with _open(path) as file:
        yield from ((field.name, str(field.type)) for field in file.schema_arrow)


def row_counts(path: Path) -> Iterator[int]:
    """Yields the number of rows in each row group."""
    with _open(path) as file:
        yield from (file.metadata.row_group(index).num_rows for index in range(file.num_row_groups))


def batches(
    path: Path, wanted: list[str], probed: list[str], limits: Limits, start: int, at_once: int
) -> Iterator[Any]:
    """Yields the rows from number `start` on, counted from 0. None stands for a row that is over the limits.

    Of a column in `probed`, a batch says only whether each cell holds anything.
    """
    with _open(path) as file:
        names = [*wanted, *probed] or file.schema_arrow.names[:1]
        for whole in file.iter_batches(at_once, columns=names, use_threads=False):
            batch, start = whole.slice(min(start, len(whole))), max(0, start - len(whole))
            if not len(batch):
                continue
            for name in probed:
                batch = batch.set_column(batch.schema.get_field_index(name), name, _is_filled(batch[name]))
            batch = batch.select([*wanted, *probed])
            if sum(map(_least_size, batch.columns)) <= limits.characters:
                yield _compact(batch)
                continue
            for index in range(len(batch)):
                row = batch.slice(index, 1)
                items = sum(_least_size(column, with_texts=False) for column in row.columns)
                size = _BYTES_PER_CHARACTER * (sum(map(_least_size, row.columns)) - items)
                yield _compact(row) if items <= limits.characters and size <= limits.bytes_with_files else None


def first_rows(path: Path, wanted: list[str], limits: Limits, count: int) -> Iterator[Any]:
    """Yields a batch for each of the first rows."""
    return islice(batches(path, wanted, [], limits, 0, 1), count)


def _open(path: Path) -> Any:
    # Python opens the file, because Arrow takes only names in UTF-8.
    return parquet.ParquetFile(path.open("rb"), buffer_size=2**20, pre_buffer=False)


def _is_filled(column: Any) -> Any:
    if _is_list(column.type):
        return compute.greater(compute.list_value_length(column), pa.scalar(0)).fill_null(False)
    if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):
        return compute.greater(compute.binary_length(column), pa.scalar(0)).fill_null(False)
    return column.is_valid()


def _is_list(kind: Any) -> bool:
    return pa.types.is_nested(kind) and kind.num_fields == 1 and not (pa.types.is_struct(kind) or pa.types.is_map(kind))


def _least_size(array: Any, with_texts: bool = True) -> int:
    """Returns about the fewest characters that an array could take as JSON, without converting it."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return _least_size(array.storage, with_texts)
    if pa.types.is_dictionary(kind):
        return _least_size(array.dictionary_decode(), with_texts)
    if pa.types.is_struct(kind):
        return _STRUCT_SIZE * len(array) + sum(_least_size(field, with_texts) for field in array.flatten())
    if pa.types.is_map(kind):
        return _least_size(array.view(pa.list_(kind.field(0))), with_texts)
    if _is_list(kind):
        return 2 * len(array) + _least_size(array.flatten(), with_texts)
    if pa.types.is_string_view(kind) or pa.types.is_binary_view(kind):
        return _least_size(array.cast(pa.large_binary()), with_texts)
    return max(len(array), array.nbytes // _BYTES_PER_CHARACTER) if with_texts else len(array)


def _compact(batch: Any) -> Any:
    """Serializes a batch's own rows. Pickling a slice would copy all of the batch that it was cut from."""
    for index, column in enumerate(batch.columns):
        if pa.types.is_dictionary(column.type):
            batch = batch.set_column(index, batch.schema.names[index], column.dictionary_decode())
    batch.validate(full=True)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue().to_pybytes()
