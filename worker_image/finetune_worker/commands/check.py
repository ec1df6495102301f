"""`finetune check`: prepares a job's data as a run would, in a temporary folder, to show what it would train on."""

import logging
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.initialization import no_init_weights

from finetune_api.job import FineTuneJob
from finetune_api.messages import Assignment
from finetune_api.spec import Spec
from finetune_worker.common.errors import first_line
from finetune_worker.common.launch import NodeConfig
from finetune_worker.data.dataset import Dataset, DataSummary
from finetune_worker.data.discovery import find_sources
from finetune_worker.data.rows import Row
from finetune_worker.models import loaders, scoring_models
from finetune_worker.models.files import ModelFiles, locate
from finetune_worker.planner.forecast import Forecast, forecast
from finetune_worker.run import identity
from finetune_worker.run.code_files import CodeFiles
from finetune_worker.run.identity import Fork
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.storage.paths import Inputs
from finetune_worker.storage.store import Store
from finetune_worker.trainer.identifying import identify_new_run
from finetune_worker.trainer.opening import count_steps, store_data, with_leak_warning, with_media_of, with_review
from finetune_worker.trainer.tokenized_data import prepare, prepare_prompts, require_answers, with_warnings

log = logging.getLogger(__name__)

_KEY = "preview"


@dataclass(frozen=True)
class ShownMedia:
    # It is empty for bytes that are inside the row.
    path: str
    # A picture's width and height, or a clip's seconds.
    size: dict[str, float]


@dataclass(frozen=True)
class Preview:
    summary: DataSummary
    steps: int
    rows: list[Row]
    tokenizer: Any
    forecast: Forecast | None
    # For each row, this has its pictures and clips by their keys.
    media: list[dict[str, ShownMedia]]
    # What the method says of the rows, besides its warnings.
    notes: list[str]


@dataclass(frozen=True)
class _Prepared:
    files: ModelFiles
    tokenizer: Any
    summary: DataSummary
    key: str
    fork: Fork | None = None


def preview(job: FineTuneJob, folder: Path, storage: Path, rows: int, memory: int | None) -> Preview:
    """Relative paths start from `folder`, and `storage` has the run folders of the job's parents."""
    spec, name = job.spec, job.metadata
    assignment = Assignment(order="wait", job_name=name.name, job_uid=name.uid, namespace=name.namespace)
    with TemporaryDirectory(prefix="finetune-check-") as scratch:
        inputs = Inputs.at(NodeConfig(storage, folder, Path(scratch, "cache"), single_host=True), assignment, spec)
        store = FolderStore(Path(scratch))
        prepared = (_prepare_continued if _has_parent_here(spec, inputs) else _prepare_new)(spec, inputs, store)
        files, summary, dataset = prepared.files, prepared.summary, Dataset(store, prepared.key)
        loaders.require_embeddings_for(summary.largest_id, loaders.load_config(files), files)
        summary, notes = with_review(with_warnings(summary, spec, files), spec, dataset)
        expected = _forecast(spec, prepared, inputs, memory)
        about_serving = expected.warnings if expected else []
        for warning in about_serving:
            log.warning("%s", warning)
        shown = range(min(rows, len(dataset)))
        return Preview(
            summary.model_copy(update={"warnings": [*summary.warnings, *about_serving]}),
            count_steps(spec, summary, prepared.fork),
            [dataset[index] for index in shown],
            prepared.tokenizer,
            expected,
            [_media_of(dataset, index) for index in shown],
            notes,
        )


def _media_of(dataset: Dataset, index: int) -> dict[str, ShownMedia]:
    if dataset.media is None:
        return {}
    from finetune_worker.data.media.decoding import size_of

    paths, kinds = dataset.media_paths(index), {span.key: span.kind for each in dataset[index] for span in each.media}
    return {key: ShownMedia(paths[key], size_of(kind, dataset.media.read(key))) for key, kind in kinds.items()}


def _has_parent_here(spec: Spec, inputs: Inputs) -> bool:
    """A parent that is named as a job may be on a cluster, and the rest of the job is still worth checking."""
    if not spec.continue_from:
        return False
    if spec.continue_from.job and not inputs.continued_folder().exists(identity.FILE):
        log.warning("There is no run in %s, so the job is checked as if it had no continueFrom.", inputs.continued)
        return False
    return True


def _prepare_new(spec: Spec, inputs: Inputs, store: Store) -> _Prepared:
    if spec.code and spec.code.path:
        CodeFiles.from_source(spec.code.path, inputs)
    files = locate(spec.model, inputs, weights=False, processor_args=spec.data.processor_args)
    sources = find_sources(spec.data, inputs)
    # A model of a kind that cannot train is named as that, and not for its tokenizer.
    loaders.load_config(files)
    tokenizer = loaders.load_tokenizer(files)
    summary = prepare(spec, files, sources, store, _KEY, tokenizer=tokenizer)
    if spec.evaluation.metrics:
        require_answers(spec, prepare_prompts(spec, files, sources, store, _KEY, tokenizer))
    return _Prepared(files, tokenizer, summary, _KEY)


def _prepare_continued(spec: Spec, inputs: Inputs, store: Store) -> _Prepared:
    checked = identify_new_run(spec, inputs)
    summary = store_data(spec, inputs, checked, store)
    summary = with_leak_warning(summary, spec, checked := with_media_of(summary, checked))
    run, files = checked.identity, checked.files
    return _Prepared(files, loaders.load_tokenizer(files), summary, run.data_key, run.fork)


def _forecast(spec: Spec, prepared: _Prepared, inputs: Inputs, memory: int | None) -> Forecast | None:
    scorers = scoring_models.locate_all(spec, inputs, weights=False)
    continues_media = bool(prepared.fork and prepared.fork.takes_media)
    try:
        # Drawing values for a meta model's weights would only take time.
        with no_init_weights():
            return forecast(spec, prepared.files, prepared.summary, memory, continues_media, scorers)
    # PEFT raises this for an adapter that it refuses. The data is worth showing all the same.
    except ValueError as error:
        log.warning("There is no estimate of memory, and the job may fail. %s", first_line(error))
        return None
