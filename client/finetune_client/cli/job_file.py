"""Reads a job file and applies --set to it."""

import uuid
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from finetune_api import KIND
from finetune_api.job import FineTuneJob
from finetune_api.problems import describe, unknown_top_level_field
from finetune_client.cli import bounded_yaml

# An API server takes no larger request.
MAX_FILE_BYTES = 3 * 2**20
_MAX_PROBLEMS, _LONGEST_PROBLEM = 50, 1000
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_METADATA = (
    *("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences", "generateName"),
    # `kubectl get -o yaml` adds these fields.
    *("uid", "generation", "resourceVersion", "creationTimestamp", "managedFields"),
)


class JobFileError(Exception):
    """A job file or a --set argument is unreadable or invalid. The message is for the user."""


def load_job(path: Path, overrides: list[str]) -> FineTuneJob:
    document = _job_document(path)
    for override in overrides:
        _set(document, override)
    metadata = document.get("metadata")
    problems = [f"{key}: {unknown_top_level_field(str(key))}" for key in document if key not in _TOP_LEVEL]
    if isinstance(metadata, dict):
        problems += [f"metadata.{key}: unknown field" for key in metadata if key not in _METADATA]
        kept = {key: metadata[key] for key in ("name", "namespace") if metadata.get(key) is not None}
        document["metadata"] = {"uid": str(uuid.uuid4()), **kept}
    document.pop("status", None)
    try:
        job = FineTuneJob.model_validate(document)
    except ValidationError as error:
        problems += describe(error, FineTuneJob).splitlines()
    if problems:
        shown = [problem[:_LONGEST_PROBLEM] for problem in problems[:_MAX_PROBLEMS]]
        shown += [f"and {len(problems) - len(shown):,} more"] * (len(problems) > len(shown))
        raise JobFileError("\n  ".join([f"{path} is not a valid job:", *shown]))
    return job


def _job_document(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise JobFileError(f"{path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        line = content.count(b"\n") + 1
        raise JobFileError(
            f"{path}, line {line}: a job file may have at most {MAX_FILE_BYTES // 2**20} MiB. "
            "If this is the data, name it in a job file's data.train."
        )
    documents = [document for document in _parse(content, str(path)) if document is not None]
    # The file may also hold what the job needs on a cluster, such as its claim.
    jobs = documents if len(documents) == 1 else [d for d in documents if isinstance(d, dict) and d.get("kind") == KIND]
    if len(jobs) != 1 or not isinstance(jobs[0], dict):
        found = len(jobs) if len(jobs) > 1 else "none"
        raise JobFileError(f"{path} should hold one {KIND}, and has {found}.")
    return jobs[0]


def _parse(text: bytes | str, source: str) -> list[Any]:
    try:
        return bounded_yaml.parse(text)
    except bounded_yaml.BadYaml as problem:
        raise JobFileError(f"{source}, line {problem.line}: {problem}.") from None


def _set(document: dict[str, Any], override: str) -> None:
    path, equals, text = override.partition("=")
    keys = path.split(".")
    if not equals or not all(keys):
        raise JobFileError(f"--set {override}: expected PATH=VALUE, such as training.learningRate=1e-4.")
    if len(keys) > bounded_yaml.MAX_DEPTH:
        raise JobFileError(f"--set {path:.80}: the path has more than {bounded_yaml.MAX_DEPTH} parts.")
    value = next(iter(_parse(text, f"--set {path}")), None)
    document["spec"] = _with_value(document.get("spec"), keys, value, f"--set {path}")


def _with_value(node: Any, keys: list[str], value: Any, source: str) -> Any:
    """Returns `node` with the value set at `keys`. It copies, because a YAML alias may share the node."""
    if not keys:
        return value
    key, *rest = keys
    if node is None:
        node = [] if key.isdecimal() else {}
    if isinstance(node, dict):
        return {**node, key: _with_value(node.get(key), rest, value, source)}
    if not isinstance(node, list):
        raise JobFileError(f"{source}: {node!r:.80} has no field {key}.")
    if not key.isdecimal() or float(key) > len(node):
        raise JobFileError(f"{source}: expected an index from 0 to {len(node)} (a new item) instead of {key}.")
    index = int(float(key))
    return [
        *node[:index],
        _with_value(node[index] if index < len(node) else None, rest, value, source),
        *node[index + 1 :],
    ]
