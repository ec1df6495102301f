"""Submits one job to a cluster in three steps: its checks, its uploads, and the job itself."""

import json
import posixpath
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from finetune_api import API_VERSION, KIND
from finetune_client.backend import StoredJob
from finetune_client.changes import Change
from finetune_client.cluster.api import ApiError, KubeApi, jobs_path
from finetune_client.definition import JobDefinition
from finetune_client.errors import AlreadyTrained, InvalidInput, JobFileError
from finetune_client.input_paths import InputPath, input_paths
from finetune_client.preflight import first_problem
from finetune_client.transfer.files import Files
from finetune_client.transfer.local_inputs import REASONS, find_local
from finetune_client.transfer.uploads import ORIGINS_ANNOTATION, Content, Upload
from finetune_operator.manifests import STORAGE_PATH, Manifest
from finetune_worker.data import file_patterns

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_CONFLICT_TRIES = 10


@dataclass(frozen=True)
class Submission:
    # The manifest's paths are already those of the uploads.
    manifest: Manifest
    uploads: list[Upload]
    # These paths are not on this machine, so they have to be on the storage.
    elsewhere: list[InputPath]
    folder: Path

    @classmethod
    def of(cls, definition: JobDefinition, namespace: str, content_of: Callable[[Path], Content]) -> "Submission":
        spec, uploads, elsewhere = definition.spec, [], []
        origins: dict[str, str] = {}
        for given in input_paths(definition.spec):
            if given.path in definition.inherited_paths:
                continue
            if found := find_local(given, definition.job.spec, definition.folder):
                uploads.append(upload := Upload.of(found, content_of))
                spec = Change(given.field, upload.path).applied_to(spec)
                origins |= {upload.path: str(found.origin.resolve())} if given.field == "model.path" else {}
            else:
                elsewhere.append(given)
        metadata: Manifest = definition.metadata | {"namespace": namespace}
        annotations = {key: value for key, value in metadata.get("annotations", {}).items() if key != _LAST_APPLIED}
        metadata["annotations"] = annotations | ({ORIGINS_ANNOTATION: json.dumps(origins)} if origins else {})
        manifest = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": spec}
        return cls(manifest, uploads, elsewhere, definition.folder)

    @property
    def job(self) -> StoredJob:
        return StoredJob(self.manifest)

    def apply(self, api: KubeApi, **query: str) -> StoredJob:
        """Creates the job, or gives the existing one this spec in place of its own."""
        path = jobs_path(self.job.namespace)
        for tries_left in reversed(range(_CONFLICT_TRIES)):
            try:
                if not (existing := api.find(f"{path}/{self.job.name}")):
                    return StoredJob(api.call("POST", path, self.manifest, fieldValidation="Strict", **query))
                old, new = existing["metadata"], self.manifest["metadata"]
                metadata = old | new | {key: old.get(key, {}) | new.get(key, {}) for key in ("labels", "annotations")}
                body = self.manifest | {"metadata": metadata}
                return StoredJob(api.call("PUT", f"{path}/{self.job.name}", body, fieldValidation="Strict", **query))
            except ApiError as error:
                if "is fixed because training has begun" in str(error):
                    raise AlreadyTrained(
                        self.job.name, str(error).partition("is invalid: ")[2].partition(":")[0]
                    ) from None
                if error.status in (400, 422):
                    raise JobFileError(str(error)) from None
                # The operator may have written the status since the job was read.
                if error.status != 409 or not tries_left:
                    raise
        raise AssertionError("The last try returns or raises.")

    @property
    def expected_on_storage(self) -> list[InputPath]:
        """The paths that should be on the storage already. A pod template may mount or fetch any file."""
        if self.job.spec.get("suspend") or self._may_bring_files:
            return []
        return [each for each in self.elsewhere if self._on_storage(each.path)]

    def paths_outside_storage(self) -> list[InputPath]:
        """Returns the paths that only the image or the chart can supply, and refuses those meant for this machine."""
        outside = [each for each in self.elsewhere if not self._on_storage(each.path) and not self._may_bring_files]
        for given in outside:
            parent = (self.folder / given.path).parent
            if given.path.startswith("~") or (parent.is_dir() and parent != parent.parent):
                raise InvalidInput(
                    REASONS[given.kind], f"{given.path}: there is no such file or folder. Correct {given.field}."
                )
        return outside

    @property
    def _may_bring_files(self) -> bool:
        template = json.dumps(self.job.spec.get("workers", {}).get("podTemplate", {}))
        return "volumeMounts" in template or "initContainers" in template

    def _on_storage(self, path: str) -> str | None:
        """Returns the path from the storage's root, or None if it leads elsewhere."""
        path = posixpath.normpath(path).removeprefix(f"{STORAGE_PATH}/" if self.job.claim_name else "")
        return None if path.startswith(("/", "../", "~")) else path

    def require_on(self, root: Files) -> None:
        for given in self.expected_on_storage:
            if not _is_on(root, str(self._on_storage(given.path))):
                where = f"the claim {self.job.claim_name}" if self.job.claim_name else root.uri()
                raise InvalidInput(
                    REASONS[given.kind],
                    f"{given.path}: there is no such file or folder, in {self.folder} or on {where}. "
                    f"Correct {given.field}.",
                )


def require_sound_data(definition: JobDefinition) -> None:
    if problem := first_problem(definition.job, definition.folder, may_be_elsewhere=True):
        raise InvalidInput(problem.reason, problem.message)


def _is_on(root: Files, path: str) -> bool:
    """A glob is looked for only as far as its first wildcard."""
    with suppress(FileNotFoundError):
        return root.size(path) >= 0
    parent, pattern = file_patterns.split_glob(path)
    names = root.names_in("" if parent == "." else parent.rstrip("/"))
    return bool(file_patterns.matching(names, pattern.partition("/")[0]) if pattern else names)
