"""A volume that all nodes share, with its files reached through a pod so that any cluster will do."""

import secrets
import shutil
import tarfile
import tempfile
from pathlib import Path, PurePosixPath
from subprocess import CompletedProcess
from typing import Any

from tests.support.cluster.client import Cluster
from tests.support.cluster.pods import CLAIM_MOUNT, restricted_pod


class Claim:
    """A ReadWriteMany claim. The pod `<name>-files` runs beside it, in the same namespace."""

    def __init__(self, cluster: Cluster, namespace: str, image: str, storage_class: str | None) -> None:
        self.name = f"storage-{secrets.token_hex(3)}"
        self._cluster = cluster
        self._namespace = namespace
        self._pod = f"{self.name}-files"
        cluster.apply(_claim_manifest(self.name, storage_class), namespace)
        cluster.apply(restricted_pod(self._pod, image, ["sleep", "infinity"], claim=self.name), namespace)
        cluster.kubectl("wait", f"pod/{self._pod}", "--for=condition=Ready", "--timeout=180s", namespace=namespace)

    def put(self, local_path: Path | str, relative: str) -> None:
        """Copy a file or a folder to `relative`, following links as a Hub snapshot needs."""
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
                tar.add(local_path, arcname=relative)
            archive.seek(0)
            # The volume's top folder is not ours to change.
            self.execute("tar", "--extract", "--no-overwrite-dir", f"--directory={CLAIM_MOUNT}", stdin=archive)

    def fetch(self, relative: str, local_path: Path | str) -> Path:
        """Copy a file or a folder so that it becomes `local_path`, and return that."""
        source, target = PurePosixPath(CLAIM_MOUNT, relative), Path(local_path)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile() as archive, tempfile.TemporaryDirectory() as unpacked:
            self.execute("tar", "--create", f"--directory={source.parent}", source.name, stdout=archive)
            archive.seek(0)
            with tarfile.open(fileobj=archive) as tar:
                tar.extraction_filter = getattr(tarfile, "data_filter", None)  # New in Python 3.11.4.
                tar.extractall(unpacked)
            fetched = Path(unpacked, source.name)
            if fetched.is_dir():
                shutil.copytree(fetched, target, dirs_exist_ok=True)
            else:
                shutil.copy(fetched, target)
        return target

    def read_text(self, relative: str) -> str:
        return self.execute("cat", f"{CLAIM_MOUNT}/{relative}").stdout

    def execute(self, *command: str, **streams: Any) -> CompletedProcess[str]:
        flags = ["--stdin"] if "stdin" in streams else []
        return self._cluster.kubectl("exec", *flags, self._pod, "--", *command, namespace=self._namespace, **streams)


def _claim_manifest(name: str, storage_class: str | None) -> dict[str, Any]:
    spec = {"accessModes": ["ReadWriteMany"], "resources": {"requests": {"storage": "5Gi"}}}
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": name},
        "spec": spec | ({"storageClassName": storage_class} if storage_class else {}),
    }
