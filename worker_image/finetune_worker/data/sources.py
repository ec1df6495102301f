"""Reads the job's sources into tokenised rows. No row is dropped or cut without being counted."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xxhash

from finetune_api.status import DataCounts
from finetune_api.what import Data, Source
from finetune_worker import heartbeat
from finetune_worker.data import json_lines
from finetune_worker.data.formats import read_example
from finetune_worker.data.rows import BadRow, Row, TokenSequence, count_supervised
from finetune_worker.data.tokenising import Tokeniser
from finetune_worker.errors import InvalidData, JobError, StorageUnavailable
from finetune_worker.places import Inputs

log = logging.getLogger(__name__)

_LOGGED_SKIPS = 20
_SEE_LOG = " The worker's log has the details."


@contextmanager
def _located(source: Source, inputs: Inputs) -> Iterator[Path]:
    try:
        yield inputs.file(source.path)
    except (FileNotFoundError, NotADirectoryError):
        path = inputs.resolve(source.path)
        raise InvalidData(f"{source.path}: there is no such file (looked for {path}). Correct data.train.") from None
    except (IsADirectoryError, PermissionError) as error:
        raise InvalidData(f"{source.path}: {error.strerror}. data.train needs a readable JSON Lines file.") from None
    except OSError as error:
        raise StorageUnavailable(f"{source.path} cannot be read: {error.strerror}.") from None


def fingerprint(source: Source, inputs: Inputs) -> str:
    digest = xxhash.xxh3_128()
    with _located(source, inputs) as path, path.open("rb") as file:
        while block := file.read(2**24):
            digest.update(block)
            heartbeat.beat()
    return digest.hexdigest()


class SourceRows:
    """Iterate once. `counts` is then complete."""

    def __init__(self, data: Data, inputs: Inputs, tokeniser: Tokeniser, max_length: int | None) -> None:
        self._data, self._inputs, self._tokeniser, self._max_length = data, inputs, tokeniser, max_length
        self.counts = DataCounts(rows=0)
        self._first_skip = ""

    def __iter__(self) -> Iterator[Row]:
        for source in self._data.train:
            seen = False
            with _located(source, self._inputs) as path:
                for number, line in json_lines.read_lines(path, source.path):
                    heartbeat.beat()
                    seen = True
                    if row := self._row(line, source, f"{source.path}, line {number}"):
                        self.counts.rows += 1
                        yield row
            if not seen:
                raise InvalidData(f"{source.path}: the file has no rows. Correct data.train.")
        if not self.counts.rows:
            raise InvalidData(f"All {self.counts.skipped} rows were skipped. The first: {self._first_skip}")

    def _row(self, line: str, source: Source, where: str) -> Row | None:
        try:
            return self._within_length(self._tokenise(line, source), where)
        except BadRow as problem:
            if problem.private and self.counts.skipped < _LOGGED_SKIPS:
                log.warning("%s: %s: %s", where, problem, problem.private)
            told = f"{where}: {problem}.{_SEE_LOG if problem.private else ''}"
            if self._data.invalid_rows == "fail":
                raise InvalidData(f"{told} Fix the row, or set data.invalidRows: skip.") from None
            self._skip(told)
            return None

    def _tokenise(self, line: str, source: Source) -> Row:
        try:
            row = self._tokeniser.tokenise(read_example(json_lines.parse(line), source))
        except (BadRow, JobError, MemoryError):
            raise
        except Exception as error:  # A template can raise anything, and the text may quote the row.
            raise BadRow(f"tokenising the row raised {type(error).__name__}", traceback.format_exc()) from None
        if not count_supervised(row):
            raise BadRow("no token of the row can be supervised")
        return row

    def _within_length(self, row: Row, where: str) -> Row | None:
        limit, longest = self._max_length, max(map(len, row))
        if limit is None or longest <= limit:
            return row
        name = "data.maxLength" if self._data.max_length else "the model's context length"
        problem = f"{where}: the row has {longest} tokens, and {name} is {limit}."
        if self._data.overlong == "fail":
            raise InvalidData(f"{problem} Shorten the row, or set data.overlong to skip or truncate.")
        cut = [TokenSequence(sequence.ids[:limit], sequence.supervised[:limit]) for sequence in row]
        cut = [sequence for sequence in cut if sequence.supervised.any()]
        if self._data.overlong == "skip" or not cut:
            self._skip(problem if cut else f"{problem} No supervised token is within that.")
            return None
        self.counts.truncated += 1
        return cut

    def _skip(self, problem: str) -> None:
        self.counts.skipped += 1
        self._first_skip = self._first_skip or problem
        if self.counts.skipped <= _LOGGED_SKIPS:
            log.warning("Skipped %s", problem)
