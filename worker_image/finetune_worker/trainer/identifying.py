"""Finds a job's model, data, code and parent, and checks that a run folder is new or holds this job's run."""

import hashlib
import json
import uuid
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from finetune_api.spec import Spec
from finetune_worker import methods
from finetune_worker.common.errors import InvalidData, InvalidModel, JobError, RunMismatch
from finetune_worker.common.launch import Launch
from finetune_worker.data.dataset import DataSummary, verified_summary
from finetune_worker.data.discovery import FoundSource, find_sources, sources_of
from finetune_worker.data.formats import reader_of
from finetune_worker.data.held_out_prompts import read_prompts
from finetune_worker.data.media.fingerprints import of_files
from finetune_worker.data.source_rows import fingerprints_like
from finetune_worker.models import scoring_models
from finetune_worker.models.files import ModelFiles, locate
from finetune_worker.run import FORMAT_VERSION, identity, parent
from finetune_worker.run.code_files import CodeFiles
from finetune_worker.run.continuation import ParentRun
from finetune_worker.run.identity import Identity
from finetune_worker.storage.paths import Inputs
from finetune_worker.storage.store import Store
from finetune_worker.trainer.tokenized_data import TOKENIZATION_VERSION


@dataclass(frozen=True)
class CheckedFolder:
    identity: Identity
    is_recorded: bool
    files: ModelFiles
    # None if tokenised data exists, so that the sources were not looked at.
    sources: list[FoundSource] | None
    # None if the tokenised data has not been looked at, or has to be made.
    data: DataSummary | None = None
    # The code that the folder lacks.
    code: CodeFiles | None = None
    # Set for a new run with continueFrom, whose folder lacks the parent's checkpoint.
    parent: ParentRun | None = None


def check_folder(launch: Launch, store: Store) -> CheckedFolder:
    """Raises unless the folder is new or holds this run. It writes nothing."""
    recorded, run_id = identity.read(store), launch.assignment.run_id
    if run_id and (not recorded or recorded.run_id != run_id):
        found = "now holds another run" if recorded else "is gone"
        raise RunMismatch(f"This job's folder {store.uri()} {found}. Restore it, or create the job again.")
    inputs = Inputs.of(launch, store.retry_policy)
    if recorded:
        return _check_recorded(launch.spec, inputs, store, recorded, is_new_job=not run_id)
    checked = identify_new_run(launch.spec, inputs, may_wait=not launch.node_config.single_host)
    if (job := launch.spec.model.from_job) and not checked.parent:
        parent.require_intact(job, inputs)
    return checked


def identify_new_run(spec: Spec, inputs: Inputs, may_wait: bool = False) -> CheckedFolder:
    code = _read_code(spec, inputs)
    if spec.continue_from:
        return _identify_continued(spec, inputs, ParentRun.find(spec, inputs, may_wait), code)
    files = locate(spec.model, inputs, processor_args=spec.data.processor_args)
    sources = find_sources(spec.data, inputs)
    current = _identify(spec, inputs, files, [source.fingerprint() for source in sources], code)
    return CheckedFolder(current, False, files, sources, code=code)


def _identify_continued(spec: Spec, inputs: Inputs, earlier: ParentRun, code: CodeFiles | None) -> CheckedFolder:
    """A job that repeats its parent's `model` or `data` may borrow their files, since its paths may start elsewhere."""
    files, borrows_model = _locate_or_borrow(spec, inputs, earlier)
    sources: list[FoundSource] | None
    try:
        sources = find_sources(spec.data, inputs)
        fingerprints = fingerprints_like(earlier.identity.data_fingerprints, sources, reader_of(spec))
    except InvalidData as error:
        if not (tokenises_alike(spec, earlier.spec) and verified_summary(earlier.store, earlier.identity.data_key)):
            raise
        if spec.evaluation.metrics and read_prompts(earlier.store, earlier.identity.data_key) is None:
            raise InvalidData(f"{error} evaluation.metrics needs the files, since the parent had no metrics.") from None
        sources, fingerprints = None, earlier.identity.data_fingerprints
    current = _identify(spec, inputs, files, fingerprints, code)
    earlier.require_same_model(spec, current.model_fingerprint)
    current.fork = earlier.fork(spec, fingerprints, methods.load(spec.method).needs(spec).may_use_reference)
    current.fork.borrows_model, current.fork.borrows_data = borrows_model, sources is None
    current.model_files_version = earlier.identity.model_files_version
    return CheckedFolder(current, False, files, sources, code=code, parent=earlier)


def _locate_or_borrow(spec: Spec, inputs: Inputs, earlier: ParentRun) -> tuple[ModelFiles, bool]:
    """Returns the model's files, and whether they are where the parent had them and not where the job says."""
    pins, source = replace(earlier.identity.pins_for(spec), fingerprint=None), spec.model.chat_template_from
    # A template's file may have been corrected since, so only the text of a named template is taken over.
    keeps_template = source and not source.path and source == earlier.spec.model.chat_template_from
    find = partial(locate, processor_args=spec.data.processor_args)
    try:
        return find(spec.model, inputs, pins if keeps_template else replace(pins, chat_template=None)), False
    except InvalidModel:
        if spec.model == earlier.spec.model:
            # The parent's claim is mounted at another path here than in its own pods.
            root = earlier.store.uri().rpartition("/")[0]
            beside = replace(inputs, root=root, parent=f"{root}/{spec.model.from_job}")
            for model, where in ((earlier.identity.resolved(spec.model), inputs), (spec.model, beside)):
                with suppress(InvalidModel):
                    return find(model, where, pins), True
        raise


def tokenises_alike(spec: Spec, other: Spec) -> bool:
    """Whether the two jobs make the same tokens of the same files."""
    return (spec.data, reader_of(spec), spec.model) == (other.data, reader_of(other), other.model)


def _check_recorded(spec: Spec, inputs: Inputs, store: Store, recorded: Identity, is_new_job: bool) -> CheckedFolder:
    """A job that has trained goes on with the folder's copies, whatever has happened to their sources."""
    if differences := identity.spec_differences(recorded, spec):
        raise identity.mismatch(store, differences)
    pins, fork = recorded.pins_for(spec), recorded.fork
    if is_new_job and not (fork and fork.borrows_model) and (source := spec.model.chat_template_from) and source.path:
        # A new job that finds the folder has its template's file compared, as its data is.
        pins = replace(pins, chat_template=None)
    files = locate(recorded.model_for(spec), inputs, pins, processor_args=spec.data.processor_args)

    trusts_tokens = not is_new_job or (
        fork and fork.borrows_data and spec.data == Spec.model_validate(recorded.spec).data
    )
    data = verified_summary(store, recorded.data_key) if trusts_tokens else None
    if data and not (spec.evaluation.metrics and read_prompts(store, recorded.data_key) is None):
        sources, fingerprints = None, recorded.data_fingerprints
    else:
        sources = find_sources(spec.data, inputs)
        fingerprints = fingerprints_like(recorded.data_fingerprints, sources, reader_of(spec))
    copy = CodeFiles.from_run(store, recorded.code_fingerprint) if recorded.code_fingerprint else None
    code = copy if copy and not is_new_job else _read_code(spec, inputs)

    current = _identify(spec, inputs, files, fingerprints, code, recorded)
    differences = _file_differences(recorded, current, spec)
    if recorded.code_fingerprint != current.code_fingerprint:
        changed = ", ".join(code.differences_from(store)[:5]) if code else ""
        differences.append(f"the code in code.path is not what it began with{f' ({changed})' if changed else ''}")
    if fork and is_new_job and _parent_run_id(inputs) not in (None, fork.run_id):
        differences.append(f"it continues another run, the one that was in {fork.folder}")
    if differences:
        raise identity.mismatch(store, differences)
    return CheckedFolder(recorded, True, files, sources, data, None if copy else code)


def _read_code(spec: Spec, inputs: Inputs) -> CodeFiles | None:
    return CodeFiles.from_source(spec.code.path, inputs) if spec.code and spec.code.path else None


def _parent_run_id(inputs: Inputs) -> str | None:
    """A run has copied all that it needs, so its parent may be gone."""
    with suppress(JobError):
        found = identity.read(inputs.continued_folder())
        return found.run_id if found else None
    return None


def _identify(
    spec: Spec,
    inputs: Inputs,
    files: ModelFiles,
    data: list[str],
    code: CodeFiles | None,
    recorded: Identity | None = None,
) -> Identity:
    scorers = scoring_models.locate_all(spec, inputs, recorded)
    model = files.fingerprint()
    made_from = [
        FORMAT_VERSION,
        TOKENIZATION_VERSION,
        model,
        list(map(of_files, data)),
        spec.digest({"data", "method"}),
    ]
    if spec.agent:
        made_from.append(reader_of(spec))
    if spec.model.chat_template or spec.model.chat_template_args:
        made_from.append(spec.model.digest({"chat_template", "chat_template_args"}))
    if fetched_template := files.chat_template if spec.model.chat_template_from else None:
        made_from.append(fetched_template)
    return Identity(
        run_id=uuid.uuid4().hex,
        spec=identity.defining_fields(spec),
        model_commit=files.commit,
        adapter_commit=files.adapter and files.adapter.commit,
        model_source=files.source,
        adapter_source=files.adapter and files.adapter.source,
        audio_encoder_source=files.audio_encoder and files.audio_encoder.source,
        audio_encoder_commit=files.audio_encoder and files.audio_encoder.commit,
        model_fingerprint=model,
        model_files_version=identity.MODEL_FILES_VERSION,
        chat_template=fetched_template,
        data_fingerprints=data,
        data_key=hashlib.sha256(json.dumps(made_from).encode()).hexdigest()[:16],
        inputs_root=inputs.root,
        code_fingerprint=code and code.fingerprint,
        scoring_models=scoring_models.pins_of(scorers),
    )


def _file_differences(recorded: Identity, current: Identity, spec: Spec) -> list[str]:
    pairs = zip(sources_of(spec.data).items(), recorded.data_fingerprints, current.data_fingerprints, strict=True)
    differences = [
        f"{'a picture or a clip that is named' if of_files(there) == of_files(here) else 'the data'} in {source.path} "
        f"({field}) is not what it was {'evaluated' if 'eval' in field else 'trained'} on"
        for (field, source), there, here in pairs
        if there != here
    ]
    if recorded.model_fingerprint != current.model_fingerprint:
        model = spec.model.name or spec.model.path or f"of the job {spec.model.from_job}"
        also = ", or its audio encoder," if spec.model.audio_encoder else ""
        differences.append(f"the model {model}{also} is not the one that it started from")
    for field, pin in (current.scoring_models or {}).items():
        if (recorded.scoring_models or {})[field].fingerprint != pin.fingerprint:
            differences.append(f"the model in {field} is not the one that it started with")
    if recorded.chat_template != current.chat_template:
        differences.append("the template in model.chatTemplateFrom is not the one that it was trained with")
    return differences
