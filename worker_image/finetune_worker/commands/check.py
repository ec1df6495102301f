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
from finetune_worker.data.batch_sampler import BatchSampler
from finetune_worker.data.dataset import Dataset, DataSummary
from finetune_worker.data.discovery import find_sources
from finetune_worker.data.rows import Row
from finetune_worker.models import loaders
from finetune_worker.models.files import ModelFiles, locate
from finetune_worker.planner.forecast import Forecast, forecast
from finetune_worker.storage.folder_store import FolderStore
from finetune_worker.storage.paths import Inputs
from finetune_worker.trainer.tokenized_data import prepare, with_warnings

log = logging.getLogger(__name__)

_KEY = "preview"


@dataclass(frozen=True)
class Preview:
    summary: DataSummary
    steps: int
    rows: list[Row]
    tokenizer: Any
    forecast: Forecast | None


def preview(job: FineTuneJob, folder: Path, storage: Path, rows: int, memory: int | None) -> Preview:
    """Relative paths start from `folder`, and `storage` has the run folder of model.fromJob."""
    spec, name = job.spec, job.metadata
    assignment = Assignment(order="wait", job_name=name.name, job_uid=name.uid, namespace=name.namespace)
    with TemporaryDirectory(prefix="finetune-check-") as scratch:
        inputs = Inputs.at(NodeConfig(storage, folder, Path(scratch, "cache"), single_host=True), assignment, spec)
        files, store = locate(spec.model, inputs, weights=False), FolderStore(Path(scratch))
        sources = find_sources(spec.data, inputs)
        # A model of a kind that cannot train is named as that, and not for its tokenizer.
        config, tokenizer = loaders.load_config(files), loaders.load_tokenizer(files)
        summary = prepare(spec, files, sources, store, _KEY, tokenizer=tokenizer)
        loaders.require_embeddings_for(summary.largest_id, config, files)
        dataset = Dataset(store, _KEY)
        summary, expected = with_warnings(summary, spec, files), _forecast(spec, files, summary, memory)
        about_serving = expected.warnings if expected else []
        for warning in about_serving:
            log.warning("%s", warning)
        return Preview(
            summary.model_copy(update={"warnings": [*summary.warnings, *about_serving]}),
            BatchSampler(len(dataset), spec.training, spec.data.shuffle).total_steps,
            [dataset[index] for index in range(min(rows, len(dataset)))],
            tokenizer,
            expected,
        )


def _forecast(spec: Spec, files: ModelFiles, summary: DataSummary, memory: int | None) -> Forecast | None:
    try:
        # Drawing values for a meta model's weights would only take time.
        with no_init_weights():
            return forecast(spec, files, summary, memory)
    # PEFT raises this for an adapter that it refuses. The data is worth showing all the same.
    except ValueError as error:
        log.warning("There is no estimate of memory, and the job may fail. %s", first_line(error))
        return None
