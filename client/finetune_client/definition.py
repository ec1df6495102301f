"""A job as its user wrote it, in a file or in Python, and what is done to it before it starts."""

import os
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeAlias

from pydantic import ValidationError

from finetune_api import KIND
from finetune_api.job import FineTuneJob
from finetune_api.problems import describe, unknown_top_level_field
from finetune_client import bounded_yaml
from finetune_client.changes import Change, combinations, plain
from finetune_client.errors import JobFileError

JobSource: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | FineTuneJob

# An API server takes no larger request.
MAX_FILE_BYTES = 3 * 2**20
_MAX_PROBLEMS, _LONGEST_PROBLEM = 50, 1000
_TOP_LEVEL = ("apiVersion", "kind", "metadata", "spec", "status")
_OWN_METADATA = ("name", "namespace", "labels", "annotations", "finalizers", "ownerReferences")
# `kubectl get -o yaml` adds these fields.
_SERVER_METADATA = ("generateName", "uid", "generation", "resourceVersion", "creationTimestamp", "managedFields")


@dataclass(frozen=True)
class JobDefinition:
    document: dict[str, Any]
    # Relative paths start from this folder.
    folder: Path
    # Messages call the definition by this name.
    source: str = "The job"
    # A file may also hold what the job needs on a cluster, such as its claim.
    companions: tuple[Any, ...] = ()
    # These paths come from another job on the same storage, so a local file of the same name is not what they mean.
    inherited_paths: frozenset[str] = frozenset()
    # A sweep has made the definition with these changes.
    swept: tuple[Change, ...] = ()

    @classmethod
    def of(cls, source: "JobSource | JobDefinition") -> "JobDefinition":
        if isinstance(source, JobDefinition):
            return source
        if isinstance(source, FineTuneJob):
            document = source.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude={"status"})
            return cls(document, Path.cwd())
        if isinstance(source, Mapping):
            return cls(plain(dict(source), "The job"), Path.cwd())
        path = Path(source).expanduser()
        documents = _documents_in(path)
        jobs = [
            each for each in documents if isinstance(each, dict) and (each.get("kind") == KIND or not documents[1:])
        ]
        if len(jobs) != 1:
            raise JobFileError(f"{path} should hold one {KIND}, and has {len(jobs) or 'none'}.")
        return cls(jobs[0], path.absolute().parent, str(path), tuple(each for each in documents if each is not jobs[0]))

    def edited(self, changes: Sequence[Change] = (), name: str | None = None) -> "JobDefinition":
        document = dict(self.document)
        for change in changes:
            document["spec"] = change.applied_to(document.get("spec"))
        if name is not None and isinstance(metadata := document.get("metadata") or {}, dict):
            document["metadata"] = metadata | {"name": name}
        return replace(self, document=document)

    def sweep(self, axes: Mapping[str, Sequence[Any]]) -> list["JobDefinition"]:
        """Returns a definition for each combination, or this one alone without any axes. All are valid."""
        metadata = self.document.get("metadata")
        if not axes or not (isinstance(metadata, dict) and "name" in metadata):
            definitions = [self]
        else:
            definitions = []
            for number, changes in enumerate(combinations(axes), start=1):
                named = self.edited(changes, f"{metadata['name']}-{number}")
                definitions.append(replace(named, source=f"{self.source} with {settings(changes)}", swept=(*changes,)))
        return [each for each in definitions if each.job]

    @property
    def name(self) -> str:
        return self.job.metadata.name

    @property
    def metadata(self) -> dict[str, Any]:
        """The metadata that is the user's own to write."""
        return {key: value for key, value in self.document["metadata"].items() if key in _OWN_METADATA and value}

    @property
    def spec(self) -> dict[str, Any]:
        """The valid spec, with no defaults filled in."""
        return self.job.spec.model_dump(mode="json", exclude_unset=True)

    @cached_property
    def job(self) -> FineTuneJob:
        """The job as this machine would run it, with a new UID and no labels. It raises if the job is invalid."""
        document = {key: value for key, value in self.document.items() if key != "status"}
        problems = [f"{key}: {unknown_top_level_field(str(key))}" for key in document if key not in _TOP_LEVEL]
        if isinstance(metadata := document.get("metadata"), dict):
            known = (*_OWN_METADATA, *_SERVER_METADATA)
            problems += [f"metadata.{key}: unknown field" for key in metadata if key not in known]
            kept = {key: metadata[key] for key in ("name", "namespace") if metadata.get(key) is not None}
            document["metadata"] = {"uid": str(uuid.uuid4()), **kept}
        try:
            job = FineTuneJob.model_validate(document)
        except ValidationError as error:
            problems += describe(error, FineTuneJob).splitlines()
        if problems:
            shown = [problem[:_LONGEST_PROBLEM] for problem in problems[:_MAX_PROBLEMS]]
            shown += [f"and {len(problems) - len(shown):,} more"] * (len(problems) > len(shown))
            raise JobFileError("\n  ".join([f"{self.source} is not a valid job:", *shown]))
        return job


def settings(changes: Sequence[Change]) -> str:
    return ", ".join(f"no {each.path}" if each.removes else f"{each.path}={each.value!s:.80}" for each in changes)


def parse_yaml(text: bytes | str, source: str) -> list[Any]:
    try:
        return bounded_yaml.parse(text)
    except bounded_yaml.BadYaml as problem:
        raise JobFileError(f"{source}, line {problem.line}: {problem}.") from None


def _documents_in(path: Path) -> list[Any]:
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
    return [document for document in parse_yaml(content, str(path)) if document is not None]
