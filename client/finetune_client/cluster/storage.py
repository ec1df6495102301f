"""A cluster job's storage. A bucket is used straight from this machine if it may, and all else through a pod."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

from finetune_client.cluster.pod_files import PodFiles
from finetune_client.cluster.session import PodSession
from finetune_client.errors import FinetuneError, InvalidArgument
from finetune_client.requirements import has_worker
from finetune_client.storage import FINETUNE, Storage, require_exported, run_location
from finetune_client.transfer.files import SCHEME, BucketFiles, Files, FilesError
from finetune_operator.manifests import STORAGE_PATH, Manifest

_EXPORT_FOLDER = "/tmp/export"
_ENDPOINT_VARIABLES = {"AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"}


class ClusterStorage(Storage):
    def __init__(self, spec: Manifest, namespace: str, name: str, session: PodSession) -> None:
        super().__init__(spec["storage"].get("uri") or STORAGE_PATH, run_location(spec, STORAGE_PATH, namespace, name))
        self._session = session
        self._job_has_endpoint = any(
            each["name"] in _ENDPOINT_VARIABLES for each in spec.get("workers", {}).get("env", ())
        )
        self._is_direct: Callable[[str], bool] = cache(self._may_use)

    def at(self, location: str) -> Files:
        return BucketFiles(location) if self._is_direct(location) else self.through_pod(location)

    def through_pod(self, location: str) -> Files:
        return PodFiles(self._session, location)

    def is_this_machine(self, location: str) -> bool:
        return False

    def export(self, options: list[str], to: Path) -> Files | None:
        if self._is_direct(self.run_location) and has_worker():
            try:
                return super().export(options, to)
            except InvalidArgument:
                raise
            except FinetuneError as error:
                # The base model may be where only the workers reach it.
                self._session.report(f"{error} Trying in the cluster.")
        exported = PodFiles(self._session, _EXPORT_FOLDER)
        arguments = ["-c", FINETUNE, "export", self.run_location, "--to", _EXPORT_FOLDER, *options]
        require_exported(*exported.run_python(arguments))
        return exported

    def _may_use(self, location: str) -> bool:
        if not location.startswith(SCHEME):
            return False
        try:
            bucket = BucketFiles(location, attempts=1)
            # A bucket of the same name on Amazon's servers would be somebody else's.
            if self._job_has_endpoint and bucket.is_on_amazon:
                return False
            bucket.require_access()
        except (FilesError, FileNotFoundError):
            return False
        return True
