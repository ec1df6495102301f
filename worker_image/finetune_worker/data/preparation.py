"""Writes the tokenized rows of a job's sources as a dataset, with its evaluation split and its summary."""

import logging
from collections.abc import Callable

import numpy as np

from finetune_api.status import DataCounts
from finetune_api.terminal import printable
from finetune_api.what import Data
from finetune_worker.data import column_templates, dataset, mixture
from finetune_worker.data.dataset import DataSummary, RowWriter
from finetune_worker.data.discovery import FoundSource
from finetune_worker.data.leakage import RowOrigins, leak_warnings
from finetune_worker.data.media import store as media_store
from finetune_worker.data.media.loading import LoadedMedia
from finetune_worker.data.media.store import MediaWriter
from finetune_worker.data.media.summary import MediaTally
from finetune_worker.data.mixture import Indices, SourceRows
from finetune_worker.data.rows import Row, Split
from finetune_worker.data.sources import SourceReader, all_skipped
from finetune_worker.data.tokenization import ExampleTokenizer
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

_MAX_WARNINGS = 20


def write_dataset(
    data: Data,
    sources: list[FoundSource],
    example_tokenizer: ExampleTokenizer,
    reader: SourceReader,
    store: Store,
    key: str,
    before_commit: Callable[[], None] = lambda: None,
) -> DataSummary:
    # A mistake in the last source's templates should not wait for all other sources to be tokenized.
    for found in sources:
        column_templates.of(found.source, found.field)
    source_rows: dict[Split, list[SourceRows]] = {"train": [], "eval": []}
    origins, place, tally, suffixes = RowOrigins(), reader.warnings, MediaTally(), list[str]()
    with dataset.writing_rows(store, key) as rows, media_store.writing_media(store, key) as media:
        for found in sources:
            start = len(rows)
            for row in reader.rows(found):
                rows.add(row, _keep_media(row, len(rows), reader.media, media, tally) if reader.media else {})
                origins.add(place.file, place.line, place.item)
            source_rows[found.split].append(SourceRows(range(start, len(rows)), found.source.repeat))
            suffixes.append(reader.media_digest.suffix)
        indices = _split_indices(source_rows, rows, data, reader)
        before_commit()
    train, held_out = indices["train"], indices["eval"]
    leaks = leak_warnings(train, held_out, np.asarray(rows.hashes), origins)
    uses_each_row_once = not len(held_out) and np.array_equal(train, np.arange(len(rows)))
    counts = DataCounts(
        rows=len(train), skipped=reader.skipped, truncated=reader.truncated, eval_rows=len(held_out) or None
    )
    summary = DataSummary(
        counts=counts,
        longest_sequence=rows.longest_sequence,
        largest_id=rows.largest_id,
        turn_end_ids=sorted(example_tokenizer.turn_end_ids),
        file_size=store.size(f"data/{key}.arrow"),
        list_sizes={} if uses_each_row_once else dataset.write_indices(store, key, indices),
        tokens=int(np.asarray(rows.tokens)[train].sum()),
        supervised_tokens=int(np.asarray(rows.supervised)[train].sum()),
        warnings=_collect_warnings(sources, example_tokenizer, reader, leaks),
        media_fingerprints=suffixes if any(suffixes) else None,
    )
    if media.count:
        summary.media = tally.summary(train, media.count, *map(store.size, media_store.file_names(key)))
    dataset.write_summary(store, key, summary)
    log.info("Tokenised %d rows (%d skipped, %d truncated).", counts.rows, counts.skipped, counts.truncated)
    return summary


def _keep_media(
    row: Row, index: int, loaded: list[LoadedMedia], writer: MediaWriter, tally: MediaTally
) -> dict[str, str]:
    """Stores those of a row's pictures and clips that are among its tokens, and returns their paths by their keys."""
    keys = {span.key for sequence in row for span in sequence.media}
    used = {item.key: item for item in reversed(loaded) if item.key in keys}
    for item in used.values():
        if writer.add(item.measured(), item.content()):
            tally.add_item(item.measured())
    if used:
        tally.add_row(index, row, {key: item.measured() for key, item in used.items()})
    return {key: printable(item.media.path) for key, item in used.items()}


def _split_indices(
    source_rows: dict[Split, list[SourceRows]], rows: RowWriter, data: Data, reader: SourceReader
) -> dict[Split, Indices]:
    indices = {split: mixture.select(of_split) for split, of_split in source_rows.items()}
    for split, listed in indices.items():
        if source_rows[split] and not len(listed):
            raise all_skipped(split, reader.first_skips[split])
    if data.eval_fraction:
        held_out = mixture.hold_out(indices["train"], np.asarray(rows.hashes), data.eval_fraction)
        return {"train": mixture.select(source_rows["train"], without=held_out), "eval": held_out}
    return indices


def _collect_warnings(
    sources: list[FoundSource],
    example_tokenizer: ExampleTokenizer,
    reader: SourceReader,
    leaks: list[str],
) -> list[str]:
    warnings = [
        f"The chat template does not read model.chatTemplateArgs.{name}, so that changes nothing."
        for name in example_tokenizer.template.unused_arguments()
    ]
    warnings += [
        f"{found.source.path}: files that are not data are left out ({len(names)}: {', '.join(names):.200})."
        for found in sources
        if (names := found.left_out)
    ]
    warnings += leaks
    # Only the warnings about control tokens can be many, so they come last and are the first to be cut off.
    return sorted([*warnings, *reader.warnings.messages()], key=lambda text: "control token" in text)[:_MAX_WARNINGS]
