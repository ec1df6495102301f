"""What rank 0 does before an attempt trains: check that the folder is this run's, claim it, and tokenise the data."""

import hashlib
import json
import logging
import uuid
from dataclasses import dataclass

from finetune_api.spec import Spec
from finetune_worker import heartbeat
from finetune_worker.data import sources
from finetune_worker.data.dataset import DataSummary, stored_summary, write_dataset
from finetune_worker.data.tokenising import Tokeniser
from finetune_worker.errors import InvalidModel, RunMismatch
from finetune_worker.launch import Launch
from finetune_worker.model import settings
from finetune_worker.model.files import ModelFiles, locate
from finetune_worker.places import Inputs
from finetune_worker.run_folder import FORMAT_VERSION, identity
from finetune_worker.run_folder.fence import Fence
from finetune_worker.run_folder.identity import Identity
from finetune_worker.run_folder.result import MODEL_FOLDER, RESULT_FILE, Result
from finetune_worker.run_folder.store import Store

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class OpenRun:
    identity: Identity
    # Whether run.json has been written.
    is_recorded: bool
    data: DataSummary
    writer: int
    # Of a run that has finished, and lacks only merged/.
    result: Result | None = None


@dataclass(frozen=True)
class _Checked:
    identity: Identity
    is_recorded: bool
    files: ModelFiles


def open_run(launch: Launch, store: Store) -> OpenRun | Result:
    def up_to_date(checked: _Checked) -> _Checked:
        # Fingerprints take time, in which another job may finish its first step here.
        return _check(launch, store) if not checked.is_recorded and store.exists(identity.FILE) else checked

    checked = up_to_date(_check(launch, store))
    is_finished = checked.is_recorded and store.exists(RESULT_FILE) and store.names_in(MODEL_FOLDER)
    result = Result.read(store) if is_finished else None
    if result and (result.merged or not wants_merged(launch.spec)):
        return result
    fence = Fence.claim(store, launch.assignment.job_uid, launch.assignment.attempt)
    store.patience.before_retry = fence.check
    checked = up_to_date(checked)

    if not result:
        store.remove(RESULT_FILE)
    for folder in ("", "data"):
        store.remove_drafts(folder)
    key = checked.identity.data_key
    data = stored_summary(store, key) or _tokenise(launch, store, checked.files, key)
    return OpenRun(checked.identity, checked.is_recorded, data, fence.writer, result)


def wants_merged(spec: Spec) -> bool:
    return spec.output.merge and spec.trains_adapter


def _check(launch: Launch, store: Store) -> _Checked:
    """Raises unless the folder is new or holds this run. Writes nothing."""
    assignment, spec = launch.assignment, launch.spec
    recorded = identity.read(store)
    if assignment.run_id and (not recorded or recorded.run_id != assignment.run_id):
        found = "now holds another run" if recorded else "is gone"
        raise RunMismatch(f"This job's folder {store.uri()} {found}. Restore it, or create the job again.")
    if recorded and (differences := identity.spec_differences(recorded, spec)):
        raise identity.mismatch(store, differences)

    files = locate(spec.model, Inputs.of(launch, store.patience), recorded.pins_for(spec) if recorded else None)
    # A job that has trained goes on with its tokenised data, whatever has happened to the source.
    reads_source = not (recorded and assignment.run_id and stored_summary(store, recorded.data_key))
    current = _identify(launch, store, files, None if reads_source else recorded)
    if recorded:
        _require_same_files(store, recorded, current, spec)
    return _Checked(recorded or current, recorded is not None, files)


def _identify(launch: Launch, store: Store, files: ModelFiles, known_data: Identity | None) -> Identity:
    spec = launch.spec
    model = files.fingerprint()
    if known_data:
        data = known_data.data_fingerprints
    else:
        data = [sources.fingerprint(source, Inputs.of(launch, store.patience)) for source in spec.data.train]
    made_from = json.dumps([FORMAT_VERSION, model, data, spec.digest({"data", "method"})])
    return Identity(
        run_id=uuid.uuid4().hex,
        spec=identity.what_half(spec),
        model_commit=files.commit,
        adapter_commit=files.adapter and files.adapter.commit,
        model_source=files.source,
        adapter_source=files.adapter and files.adapter.source,
        model_fingerprint=model,
        data_fingerprints=data,
        data_key=hashlib.sha256(made_from.encode()).hexdigest()[:16],
    )


def _require_same_files(store: Store, recorded: Identity, current: Identity, spec: Spec) -> None:
    pairs = zip(spec.data.train, recorded.data_fingerprints, current.data_fingerprints, strict=True)
    differences = [
        f"the data in {source.path} (data.train.{index}) is not what it was trained on"
        for index, (source, there, here) in enumerate(pairs)
        if there != here
    ]
    if recorded.model_fingerprint != current.model_fingerprint:
        model = spec.model.name or spec.model.path or f"of the job {spec.model.from_job}"
        differences.append(f"the model {model} is not the one that it started from")
    if differences:
        raise identity.mismatch(store, differences)


def _tokenise(launch: Launch, store: Store, files: ModelFiles, key: str) -> DataSummary:
    heartbeat.begin("tokenising the data")
    config, tokenizer = settings.load_config(files), settings.load_tokenizer(files)
    data, context = launch.spec.data, settings.context_length(config)
    if data.max_length and context and data.max_length > context and not getattr(config, "rope_parameters", None):
        raise InvalidModel(f"data.maxLength is {data.max_length}, but {files.source} has only {context} positions.")
    tokeniser = Tokeniser(tokenizer, settings.declared_stop_ids(files, tokenizer))
    rows = sources.SourceRows(data, Inputs.of(launch, store.patience), tokeniser, data.max_length or context)
    summary = write_dataset(store, key, rows, tokeniser)
    log.info(
        "Tokenised %d rows (%d skipped, %d truncated).", rows.counts.rows, rows.counts.skipped, rows.counts.truncated
    )
    return summary
