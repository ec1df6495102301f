"""A connection to a job's storage through a pod: one of its own, or a worker's that is running anyway."""

import inspect
import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_client.backend import StoredJob, Use
from finetune_client.cluster.api import KubeApi, core_path
from finetune_client.cluster.claims import claims_of, holders_among, require_claim
from finetune_client.cluster.exec_stream import ExecStream
from finetune_client.cluster.files_manifest import files_pod
from finetune_client.cluster.files_pod import START_SECONDS, FilesPod, PodRefused, sized
from finetune_client.errors import ConnectionLost, FinetuneError
from finetune_client.transfer import files, server, wire
from finetune_operator.manifests import CONTAINER, JOB_NAME_LABEL, ROLE_LABEL, STORAGE_PATH, Manifest

_LOAD_AND_SERVE = """
import json, sys, types
for name, source in json.loads(sys.stdin.buffer.readline()).items():
    module = sys.modules[name] = types.ModuleType(name)
    exec(source, vars(module))
module.serve(owns_pod=sys.argv[1] == "True")
"""
# Each is tried in turn. The last leaves the resources to a LimitRange.
_SIZES: tuple[Manifest, ...] = (sized("100m", "128Mi", "1", "512Mi"), sized("10m", "64Mi", "100m", "192Mi"), {})
_EXPORT_SIZES: tuple[Manifest, ...] = (sized("250m", "1Gi", "2", "4Gi"), sized("100m", "512Mi", "500m", "1Gi"), {})
_GLANCE_SECONDS, _LEAVING_SECONDS = 20, 60


class PodSession:
    def __init__(self, api: KubeApi, job: Callable[[], StoredJob], use: Use, report: Callable[[str], None]) -> None:
        """`job` is called only if a pod is needed, and returns the job with the status that the operator gave it."""
        self._api, self._job, self.use, self.report = api, job, use, report
        self._pod: FilesPod | None = None
        self._stream: ExecStream | None = None

    def wire(self) -> wire.Wire:
        if not self._stream:
            job = self._job()
            command = ["python", "-c", _LOAD_AND_SERVE]
            name = self._choose_pod(job)
            self._stream = ExecStream(self._api, job.namespace, name, CONTAINER, [*command, str(bool(self._pod))])
            sources = {module.__name__: inspect.getsource(module) for module in (files, wire, server)}
            self._stream.write(f"{json.dumps(sources)}\n".encode())
            printed = b""
            while not printed.endswith(wire.GREETING):
                printed = printed[-len(wire.GREETING) :] + self._stream.read(1)
        return wire.Wire(self._stream.read, self._stream.write)

    def close(self) -> None:
        """The session can be used again afterwards, and then finds a new pod."""
        stream, pod, self._stream, self._pod = self._stream, self._pod, None, None
        if stream:
            stream.close()
        if pod:
            pod.remove()

    def _choose_pod(self, job: StoredJob) -> str:
        claim = job.claim_name
        modes = require_claim(self._api, job.namespace, claim)["spec"]["accessModes"] if claim else ["ReadWriteMany"]
        pods = self._api.items(core_path(job.namespace, "pods"))
        holders = holders_among(pods, claim)
        own = [pod for pod in pods if pod["metadata"].get("labels", {}).get(JOB_NAME_LABEL) == job.name]
        workers = [pod["metadata"]["name"] for pod in (holders if claim else own) if _can_serve(pod, claim)]
        preferred = [name for name in workers if any(name == pod["metadata"]["name"] for pod in own)]
        if preferred and self.use in (Use.READ, Use.FOLLOW):
            return preferred[0]
        if self.use is Use.FOLLOW:
            raise ConnectionLost(f"The job {job.name} has no running worker.")
        try:
            if holders and "ReadWriteOncePod" in modes:
                raise PodRefused(
                    f"The claim {claim} is ReadWriteOncePod, and the pod {holders[0]['metadata']['name']} holds it: "
                    "try again when that has ended."
                )
            return self._start_pod(job, None if "ReadWriteMany" in modes else next(iter(holders), None))
        except PodRefused as refusal:
            self.close()
            if _is_leaving(job, own):
                raise ConnectionLost(str(refusal)) from None
            if not workers or self.use is Use.EXPORT:
                raise
            return workers[0]

    def _start_pod(self, job: StoredJob, neighbour: Manifest | None) -> str:
        exports = self.use is Use.EXPORT
        if not (job.status.worker_image or job.manifest["spec"].get("workers", {}).get("image")):
            raise no_operator(job.namespace)
        # A download may have to bring the base model from a bucket, or from another of the pod's volumes.
        has_base_elsewhere = job.spec["model"].get("path", "").startswith(("/", "../", files.SCHEME))
        needs_environment = exports or not job.claim_name or (has_base_elsewhere and self.use is Use.READ)
        template = files_pod(self._without_deleted_parents(job), job.status.platform, needs_environment, neighbour)
        self._pod = FilesPod(self._api, job.namespace, self.report)
        seconds = _GLANCE_SECONDS if self.use is Use.GLANCE else START_SECONDS
        return self._pod.start(template, _EXPORT_SIZES if exports else _SIZES, seconds)

    def _without_deleted_parents(self, stored: StoredJob) -> FineTuneJob:
        """A parent's claim may have been deleted since, and a pod that names a missing claim never starts."""
        job, claims = stored.parsed(), core_path(stored.namespace, "persistentvolumeclaims")
        lifecycle = job.status.lifecycle
        lifecycle.continued = None
        if (claim := lifecycle.parent and lifecycle.parent.claim_name) and not self._api.find(f"{claims}/{claim}"):
            lifecycle.parent = None
        return job


def no_operator(namespace: str) -> FinetuneError:
    return FinetuneError(
        f"No operator takes up jobs in the namespace {namespace}: ask an administrator whether finetune-operator is "
        "running and watches it."
    )


def _is_leaving(job: StoredJob, pods: list[Manifest]) -> bool:
    """Whether the job's workers are about to free the quota and the claim, or have only just done so."""
    ended = job.status.completion_time
    if ended and datetime.now(UTC) - ended < timedelta(seconds=_LEAVING_SECONDS):
        return True
    return any("deletionTimestamp" in pod["metadata"] for pod in pods)


def _can_serve(pod: Manifest, claim: str | None) -> bool:
    metadata = pod["metadata"]
    is_ready = any(each["type"] == "Ready" and each["status"] == "True" for each in pod["status"].get("conditions", ()))
    if JOB_NAME_LABEL not in metadata.get("labels", ()) or "deletionTimestamp" in metadata or not is_ready:
        return False
    # A rollout pod's own container may have little memory to spare.
    if ROLE_LABEL in metadata["labels"]:
        return False
    mounts = (
        mount for each in pod["spec"]["containers"] if each["name"] == CONTAINER for mount in each["volumeMounts"]
    )
    return not claim or any(
        (mount["mountPath"], claims_of(pod).get(mount["name"])) == (STORAGE_PATH, claim) for mount in mounts
    )
