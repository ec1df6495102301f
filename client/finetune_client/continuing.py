"""Makes the job that goes on from another run: the parent's spec, the user's changes, and continueFrom."""

import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.base import MAX_NAME_LENGTH
from finetune_api.job import QUEUE_LABEL
from finetune_api.spec import Spec
from finetune_client.backend import StoredJob
from finetune_client.changes import Change
from finetune_client.definition import JobDefinition
from finetune_client.errors import InvalidArgument
from finetune_client.input_paths import input_paths
from finetune_client.local.checks import edited_input
from finetune_client.local.settings_file import read_settings
from finetune_client.run_folder import RunFolder
from finetune_client.transfer.files import SCHEME
from finetune_client.transfer.uploads import ORIGINS_ANNOTATION
from finetune_operator.manifests.labels import inherited_labels
from finetune_worker.common.errors import RunMismatch
from finetune_worker.run import code_files, identity
from finetune_worker.run.manifest import complete_checkpoints
from finetune_worker.run.result import Result


def of_job(parent: StoredJob, inputs: Path | None, name: str | None, changes: Sequence[Change]) -> JobDefinition:
    """`inputs` is the local folder that the parent's relative paths start from, or None if they are on a cluster."""
    status, labels = parent.status, parent.manifest["metadata"].get("labels", {})
    if status.phase in ("Failed", "Suspended") and not status.checkpoint:
        raise InvalidArgument(f"The job {parent.name} has saved no checkpoint, so there is nothing to go on from.")
    # A GitOps tool would take a job with its label for one of its own, and prune it.
    labels = inherited_labels(labels) | {key: value for key, value in labels.items() if key == QUEUE_LABEL}
    metadata = {"name": parent.name, "namespace": parent.namespace, "labels": labels}
    if origins := parent.manifest["metadata"].get("annotations", {}).get(ORIGINS_ANNOTATION):
        metadata["annotations"] = {ORIGINS_ANNOTATION: origins}
    spec = parent.spec | {"suspend": False, "continueFrom": {"job": parent.name}}
    child = _child(metadata, spec, inputs, name, changes)
    saved_step = status.checkpoint.step if status.checkpoint else None
    # Local files may have been edited since, which the workers will see.
    last_step = status.progress.step if status.progress and status.phase == "Succeeded" and not inputs else None
    _require_steps_left(child, parent.parsed().spec, changes, saved_step, last_step)
    return child


def of_folder(parent: RunFolder, name: str | None, changes: Sequence[Change]) -> JobDefinition:
    """The job is to run on this machine, and its run folder lies beside the parent's."""
    try:
        recorded = identity.read(parent)
    except RunMismatch:
        raise InvalidArgument(f"{parent.uri(identity.FILE)} is missing, damaged or from a newer release.") from None
    if not recorded or not (checkpoints := complete_checkpoints(parent)):
        raise InvalidArgument(f"{parent.uri()} has no checkpoint to go on from. Name a run folder, as in runs/NAME.")
    metadata = {"name": re.sub("[^a-z0-9]+", "-", parent.name.lower()).strip("-") or "run"}
    spec = read_settings(parent) | _as_written(recorded.spec) | {"continueFrom": {"path": parent.uri()}}
    if parent.uri().startswith(SCHEME):
        if parent.uri().count("/") < 4:
            raise InvalidArgument(f"{parent.uri()} is not <storage.uri>/<namespace>/<job>, so no run can go beside it.")
        spec["storage"], metadata["namespace"] = {"uri": parent.uri().rsplit("/", 2)[0]}, parent.uri().split("/")[-2]
    root = recorded.inputs_root or ""
    inputs = Path(root) if root.startswith("/") and Path(root).is_dir() else Path.cwd()
    if (code := spec.get("code", {}).get("path")) and "://" not in code and not (inputs / code).is_dir():
        spec["code"] = spec["code"] | {"path": parent.uri(code_files.FOLDER)}
    child, last_step = _child(metadata, spec, inputs, name, changes), None
    if child.name == parent.name:
        raise InvalidArgument(f"--name {name} is the parent's own. Give the new run another.")
    with suppress(FileNotFoundError, ValueError):
        last_step = Result.read(parent).progress.step
    # New rows under the old name start the epochs anew.
    if not child.job.spec.training.max_steps and edited_input(child, recorded) == "data":
        last_step = None
    _require_steps_left(child, Spec.model_validate(recorded.spec), changes, checkpoints[0].step, last_step)
    return child


def _as_written(recorded: dict[str, Any]) -> dict[str, Any]:
    """Takes out of run.json's spec what would not suit a changed job: its storage, and a default learning rate."""
    spec = {key: value for key, value in recorded.items() if key != "storage"}
    unset = Change("training.learningRate", removes=True).applied_to(spec)
    return unset if Spec.model_validate(unset).learning_rate == spec["training"].get("learningRate") else spec


def _child(
    metadata: dict[str, Any], spec: dict[str, Any], inputs: Path | None, name: str | None, changes: Sequence[Change]
) -> JobDefinition:
    parent = metadata["name"]
    document = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
    child = JobDefinition(document, inputs or Path.cwd(), f"The job that continues {parent}")
    child = child.edited(changes, name or _next_name(parent))
    if child.name == parent and "job" in spec["continueFrom"]:
        raise InvalidArgument(f"--name {name} is the parent's own. Give the new job another.")
    inherited = {each.path for each in input_paths(spec)}
    new = [each for each in input_paths(child.spec) if each.path not in inherited or _is_named(each.path, changes)]
    if not inputs:
        return replace(child, inherited_paths=frozenset(inherited - {each.path for each in new}))
    # The user means a new path from where the command was typed, and the parent's start from its job file.
    return child.edited([Change(each.field, str(Path(each.path).expanduser().absolute())) for each in new])


def _next_name(parent: str) -> str:
    """The name depends only on the parent's, so that the same command finds the same run again."""
    stem, again, number = re.fullmatch(r"(.*?)(-continued(?:-(\d{1,9}))?)?", parent).groups()  # type: ignore[union-attr]
    suffix = f"-continued-{int(number or 1) + 1}" if again else "-continued"
    return stem[: MAX_NAME_LENGTH - len(suffix)].rstrip("-.") + suffix


def _is_named(path: str, changes: Sequence[Change]) -> bool:
    return any(json.dumps(path) in json.dumps(change.value) for change in changes)


def _require_steps_left(
    child: JobDefinition, parent: Spec, changes: Sequence[Change], saved_step: int | None, last_step: int | None
) -> None:
    """Refuses the cases that show without the data. The workers refuse the others."""
    spec = child.job.spec
    training, step = spec.training, (spec.continue_from and spec.continue_from.step) or saved_step
    if not step:
        return
    problem = f"{child.source} has no steps left to do, since it starts after step {step}"
    if training.max_steps and training.max_steps <= step:
        example = f"--set training.maxSteps={2 * step}"
        raise InvalidArgument(f"{problem}: raise training.maxSteps, which counts the parent's too, as in {example}.")
    has_same_rows = not any(change.path.startswith("data") for change in changes) and (
        (training.seed, training.batch_size) == (parent.training.seed, parent.training.batch_size)
    )
    is_by_epochs = not (training.max_steps or parent.training.max_steps)
    if is_by_epochs and has_same_rows and step == last_step and training.epochs <= parent.training.epochs:
        example = f"--set training.epochs={parent.training.epochs + 1:g}"
        raise InvalidArgument(f"{problem}: name new data, or raise training.epochs or maxSteps, as in {example}.")
