"""The readers of the file types. Each module names its SUFFIXES and has a `read` that yields a file's records."""

import codecs
import gzip
import io
import zlib
from collections.abc import Generator, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import ModuleType

from finetune_api.terminal import printable
from finetune_api.what import Source
from finetune_worker.common.errors import InvalidData, first_line
from finetune_worker.data.decoders.process import Decoder
from finetune_worker.data.files import json_rows, parquet, plain_text, recognition, table, workbook
from finetune_worker.data.files.opening import GZIP_SIGNATURE, MAX_UNPACKED_RATIO, OpenFile, UnpacksTooFar, copied
from finetune_worker.data.files.records import BadFile, Record, not_text
from finetune_worker.data.warnings import DataWarnings

_TYPES = {suffix: module for module in (json_rows, table, parquet, workbook, plain_text) for suffix in module.SUFFIXES}
SUFFIXES = tuple(_TYPES)


@dataclass(frozen=True)
class DataFile:
    # The name that the user knows the file by. Its suffix gives the file's type.
    name: str
    path: Path


def type_of(name: str) -> ModuleType | None:
    return _TYPES.get(PurePath(name.lower().removesuffix(".gz")).suffix)


def read(
    file: DataFile, source: Source, warnings: DataWarnings, decoder: Decoder | None = None
) -> Generator[Record, None, None]:
    """Yields a file's records, and keeps `warnings.file` at the file, or the sheet, that they come from."""
    warnings.file = printable(file.name)
    _require_known(source.encoding, warnings.file)
    try:
        with (
            nullcontext(decoder) if decoder else Decoder() as child,
            # A file is opened several times, and a pipe gives its content only once.
            copied(file.path.open("rb")) if file.path.is_fifo() else nullcontext(file.path) as path,
        ):
            opened = OpenFile(path, _is_compressed(file.name, path), source.encoding, child)
            yield from _records(opened, type_of(file.name), source, warnings)
    except BadFile as problem:
        raise InvalidData(f"{warnings.file}, line {problem.line}: {problem}") from problem


def _records(file: OpenFile, by_suffix: ModuleType | None, source: Source, warnings: DataWarnings) -> Iterator[Record]:
    line = 0
    try:
        for record in recognition.reader_for(file, by_suffix, source, warnings).read(file, source, warnings):
            line = record.line
            yield record
    except (gzip.BadGzipFile, EOFError, zlib.error):
        raise BadFile(line + 1, "the file is not gzip, or is damaged or cut short. Compress it again.") from None
    except UnpacksTooFar:
        problem = f"the file unpacks to more than {MAX_UNPACKED_RATIO} times its size. If that is right, unpack it."
        raise BadFile(line + 1, problem) from None
    except UnicodeError as error:
        # UTF-16's decoder does not escape its bad bytes, and runs ahead of the rows.
        raise not_text(line + 1, file.encoding, f"here or further on, {first_line(error)}") from None


def _is_compressed(name: str, path: Path) -> bool:
    with path.open("rb") as stream:
        return name.lower().endswith(".gz") or stream.read(len(GZIP_SIGNATURE)) == GZIP_SIGNATURE


def _require_known(encoding: str, name: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
        codecs.lookup(encoding)
    except (LookupError, ValueError):
        raise InvalidData(
            f"{name}: Python knows no text encoding {encoding!r}. Set the source's `encoding` to one such as utf-8, "
            "utf-16, cp1252 or shift_jis."
        ) from None
