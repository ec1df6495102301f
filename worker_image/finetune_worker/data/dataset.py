"""The tokenised data in the run folder: an Arrow file that every rank maps, and a summary that is written last."""

import itertools
from contextlib import suppress

import numpy as np
import pyarrow as pa

from finetune_api.base import Document
from finetune_api.status import DataCounts
from finetune_worker.data.rows import Row, TokenSequence
from finetune_worker.data.sources import SourceRows
from finetune_worker.data.tokenising import Tokeniser
from finetune_worker.run_folder.store import Store

_SCHEMA = pa.schema(
    {"ids": pa.list_(pa.int32()), "supervised": pa.list_(pa.bool_()), "lengths": pa.list_(pa.int32())},
)
_ROWS_PER_BATCH = 1024


class DataSummary(Document):
    counts: DataCounts
    longest_sequence: int
    largest_id: int
    turn_end_ids: list[int]
    file_size: int


def stored_summary(store: Store, key: str) -> DataSummary | None:
    """None if the data has to be made, or made again because a copy of the folder left it incomplete."""
    with suppress(FileNotFoundError, ValueError):
        summary = DataSummary.model_validate_json(store.read(f"data/{key}.json"))
        return summary if summary.file_size == store.size(f"data/{key}.arrow") else None
    return None


def write_dataset(store: Store, key: str, source: SourceRows, tokeniser: Tokeniser) -> DataSummary:
    longest = largest = 0
    rows = iter(source)
    with store.writing(f"data/{key}.arrow") as file, pa.ipc.new_file(file, _SCHEMA) as writer:
        while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
            ids = [np.concatenate([sequence.ids for sequence in row]) for row in batch]
            supervised = [np.concatenate([sequence.supervised for sequence in row]) for row in batch]
            lengths = [[len(sequence) for sequence in row] for row in batch]
            writer.write_batch(pa.record_batch([ids, supervised, lengths], schema=_SCHEMA))
            longest = max(longest, *map(max, lengths))
            largest = max(largest, *(int(row.max()) for row in ids))
    summary = DataSummary(
        counts=source.counts,
        longest_sequence=longest,
        largest_id=largest,
        turn_end_ids=sorted(tokeniser.turn_end_ids),
        file_size=store.size(f"data/{key}.arrow"),
    )
    store.write(f"data/{key}.json", summary.to_json().encode())
    return summary


def held_out(store: Store, key: str, summary: DataSummary) -> "Dataset | None":
    """The rows to evaluate on."""
    return Dataset(store, f"{key}-eval") if summary.counts.eval_rows else None


class Dataset:
    def __init__(self, store: Store, key: str) -> None:
        self._table = pa.ipc.open_file(pa.memory_map(str(store.local_path(f"data/{key}.arrow")))).read_all()

    def __len__(self) -> int:
        return self._table.num_rows

    def __getitem__(self, index: int) -> Row:
        ids, supervised, lengths = (
            self._table[name][index].values.to_numpy(zero_copy_only=False) for name in _SCHEMA.names
        )
        cuts = lengths.cumsum()[:-1]
        return [TokenSequence(*pair) for pair in zip(np.split(ids, cuts), np.split(supervised, cuts), strict=True)]
