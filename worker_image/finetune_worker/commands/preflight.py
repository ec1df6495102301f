"""Finds a missing file or a wrong column at once, by reading the start of a job's local files without a tokenizer.

It raises only what the job itself would fail with. Whatever it cannot judge quickly is left to the job.
"""

import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from finetune_api.spec import Spec
from finetune_api.what import Model
from finetune_worker.data import column_templates, file_patterns, files
from finetune_worker.data.decoders.process import Decoder
from finetune_worker.data.discovery import FoundSource, explaining_os_errors, find_source, sources_of
from finetune_worker.data.files import DataFile, parquet, workbook
from finetune_worker.data.formats import ExampleReader, for_method, reader_of
from finetune_worker.data.rows import BadRow
from finetune_worker.data.sources import all_skipped, no_rows, reason_to_skip, refusal
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.run.code_files import CodeFiles
from finetune_worker.storage.paths import Inputs

log = logging.getLogger(__name__)

# So much is read of each source, and of each of those files.
MAX_FILES, MAX_ROWS, _MAX_CHARACTERS = 8, 200, 2**20
# A workbook, or a compressed Parquet file, is decoded whole before its first row.
_MAX_WHOLE_BYTES = 2**21


@dataclass
class _Start:
    """What the start of a source has shown."""

    rows: int = 0
    readable: int = 0
    is_whole: bool = True
    first_skip: str = ""


def require_model_and_code(spec: Spec, inputs: Inputs) -> None:
    if spec.code and spec.code.path and _is_missing(spec.code.path, inputs):
        CodeFiles.from_source(spec.code.path, inputs)
    model = spec.model
    paths = [
        model.path,
        model.adapter and model.adapter.path,
        model.chat_template_from and model.chat_template_from.path,
        model.audio_encoder and model.audio_encoder.path,
    ]
    # The folder of model.fromJob is not known here.
    if not model.from_job and any(path and _is_missing(path, inputs) for path in paths):
        _explain_absence(model, "model", inputs)
    for field, scorer in spec.scoring_models.items():
        if scorer.path and _is_missing(scorer.path, inputs):
            _explain_absence(scorer, field, inputs)


def _explain_absence(model: Model, section: str, inputs: Inputs) -> None:
    """Raises what the job would. That takes slow imports, so it is left until a path is known to be missing."""
    from finetune_worker.models.files import locate

    locate(model, inputs, weights=False, section=section)


def _is_missing(path: str, inputs: Inputs) -> bool:
    return "://" not in path and not os.path.lexists(inputs.resolve(path))


def require_readable_data(spec: Spec, inputs: Inputs, may_be_elsewhere: bool) -> None:
    """With `may_be_elsewhere`, a source that is not on this machine is passed over."""
    sources = sources_of(spec.data)
    local = [
        find_source(field, source, inputs)
        for field, source in sources.items()
        if "://" not in source.path and not (may_be_elsewhere and _has_no_file(source.path, inputs))
    ]
    for field, source in sources.items():
        column_templates.of(source, field)
    with Decoder() as decoder:
        starts = {found.field: _read_start(found, spec, decoder, may_be_elsewhere) for found in local}
    for split in ("train", "eval"):
        of_split = [starts.get(field) for field in sources if field.startswith(f"data.{split}")]
        if of_split and all(start and start.is_whole and not start.readable for start in of_split):
            raise all_skipped(split, next(filter(None, of_split)).first_skip)


def _has_no_file(path: str, inputs: Inputs) -> bool:
    folder, pattern = file_patterns.split_glob(path)
    names = inputs.files_below(folder, file_patterns.depth_of(pattern)) if pattern else []
    return _is_missing(path, inputs) and not (names and file_patterns.matching(names, pattern))


def _read_start(found: FoundSource, spec: Spec, decoder: Decoder, may_be_elsewhere: bool) -> _Start:
    chosen = list(filter(_starts_quickly, found.files[:MAX_FILES]))
    start, warnings = _Start(is_whole=len(chosen) == len(found.files)), DataWarnings()
    source = for_method(found.source, reader_of(spec))
    examples = ExampleReader(source, found.field, warnings, None if may_be_elsewhere else found.media_files)

    def problems(file: DataFile) -> Iterator[BadRow | None]:
        size, examples.file = 0, file
        with explaining_os_errors(file.name, found.field), closing(files.read(file, source, warnings, decoder)) as rows:
            for count, record in enumerate(rows, start=1):
                warnings.line, warnings.item = record.line, record.item
                yield _problem(record.columns, examples)
                if count == MAX_ROWS or (size := size + len(str(record.columns))) > _MAX_CHARACTERS:
                    start.is_whole = False
                    return

    for problem in (problem for file in chosen for problem in problems(file)):
        start.rows, start.readable = start.rows + 1, start.readable + (not problem)
        if problem and spec.data.invalid_rows == "fail":
            if problem.private:
                log.warning("%s: %s: %s", warnings.where, problem, problem.private)
            raise refusal(warnings.where, problem)
        if problem and not start.first_skip:
            start.first_skip = reason_to_skip(warnings.where, problem)
    if start.is_whole and not start.rows:
        raise no_rows(found)
    return start


def _starts_quickly(file: DataFile) -> bool:
    # A pipe gives its rows only once, and the job needs them.
    if not file.path.is_file():
        return False
    kind = files.type_of(file.name)
    is_decoded_whole = kind is workbook or (kind is parquet and file.name.lower().endswith(".gz"))
    return not is_decoded_whole or file.path.stat().st_size <= _MAX_WHOLE_BYTES


def _problem(columns: dict[str, object] | BadRow, examples: ExampleReader) -> BadRow | None:
    if isinstance(columns, BadRow):
        return columns
    try:
        examples.read(columns)
    except BadRow as problem:
        return problem
    return None
