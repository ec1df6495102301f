"""Finds blockers that no pod's status shows: an unusable claim, and a volume or a network that cannot be set up."""

import asyncio
import math
import random
import re
import time
from contextlib import suppress
from urllib.parse import quote

from finetune_api.job import FineTuneJob
from finetune_api.messages import MAX_MESSAGE_LENGTH
from finetune_api.status import Cause
from finetune_operator.backends.cache import CachedPod
from finetune_operator.backends.kube import ApiError, KubeClient
from finetune_operator.lifecycle.roles import title
from finetune_operator.manifests import Manifest

CLAIM_MISSING = "ClaimMissing"
_MIN_READ_INTERVAL_SECONDS = 2
_VOLUME_PROBLEM = re.compile("unbound immediate PersistentVolumeClaims|persistent volumes to bind|VolumeBinding")
_SETUP_FAILURE_REASONS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox")


class ClaimChecker:
    """Checks jobs' PersistentVolumeClaims. All jobs share its briefly cached reads, since many name the same claim."""

    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._reads: dict[str, asyncio.Task[Manifest | None]] = {}

    async def check(self, job: FineTuneJob) -> Cause | None:
        """Returns why the job cannot use its claim, or None if nothing is known against it."""
        if not job.spec.storage or not (name := job.spec.storage.claim_name):
            return None
        try:
            claim = await self._read(job.metadata.namespace, name)
        except ApiError as error:
            # An operator that may not read claims skips the check. The pods show the problem too, if less plainly.
            if error.status != 403:
                raise
            return None
        if not claim:
            message = f"storage.claimName {name}: there is no such PersistentVolumeClaim in this namespace. Create it."
            return Cause(kind="Waiting", reason=CLAIM_MISSING, message=message)
        modes = claim["spec"].get("accessModes", [])
        # A job that has already trained on this claim may have all its pods on one node, which works.
        if "ReadWriteMany" in modes or job.status.run_id:
            return None
        if job.spec.workers.nodes > 1:
            need, cure = f"{job.spec.workers.nodes} nodes have to write to it", "one node"
        elif job.spec.rollout_replicas:
            need, cure = "the rollout pods read it from nodes of their own", "rollouts.replicas: 0"
        else:
            return None
        message = (
            f"The claim {name} is {' and '.join(modes)}, but {need}. Use a ReadWriteMany claim, storage.uri, or {cure}."
        )
        return Cause(kind="Waiting", reason="ClaimNotShared", message=message)

    async def describe_unbound(self, namespace: str, pods: list[CachedPod]) -> str:
        """Names the unbound claims of a pod that the scheduler holds back for them, which its message does not."""
        held_back = (pod for pod in pods if pod.worker.blocker and _VOLUME_PROBLEM.search(pod.worker.blocker.message))
        sentences = []
        for name in next((pod.claims for pod in held_back), ()):
            with suppress(ApiError):
                claim = await self._read(namespace, name)
                if claim and claim.get("status", {}).get("phase") != "Bound":
                    storage_class = claim["spec"].get("storageClassName")
                    kind = f"of the storage class {storage_class}" if storage_class else "which has no storage class"
                    sentences.append(
                        f"The claim {name}, {kind}, is not bound to a volume. `kubectl describe pvc {name}` says why."
                    )
        return " ".join(sentences)

    async def _read(self, namespace: str, name: str) -> Manifest | None:
        claims = f"/api/v1/namespaces/{namespace}/persistentvolumeclaims"

        async def read() -> Manifest | None:
            try:
                # The name is quoted, because it comes from a user and must not change the path.
                found = await self._kube.call("GET", f"{claims}/{quote(name, safe='')}")
            except ApiError as error:
                if error.status not in (400, 404):
                    raise
                return None
            finally:
                asyncio.get_running_loop().call_later(_MIN_READ_INTERVAL_SECONDS, self._reads.pop, key)
            return found

        if (key := f"{claims}/{name}") not in self._reads:
            self._reads[key] = asyncio.create_task(read())
        return await asyncio.shield(self._reads[key])


class EventReader:
    """Reads pods' events for all jobs, one read per namespace at a time, since a read scans all of its events."""

    def __init__(self, kube: KubeClient) -> None:
        self._kube = kube
        self._busy: set[str] = set()

    async def read_unless_busy(self, namespace: str, uid: str) -> list[Manifest] | None:
        """Returns a pod's events, or None during another read in its namespace, as waiting would delay a reconcile."""
        if namespace in self._busy:
            return None
        self._busy.add(namespace)
        try:
            path = f"/api/v1/namespaces/{namespace}/events"
            return (await self._kube.call("GET", path, fieldSelector=f"involvedObject.uid={uid}"))["items"]
        finally:
            self._busy.remove(namespace)


class PodSetupMonitor:
    """Finds out from Kubernetes events why a job's pods are stuck in setting up their volumes or network.

    It reads the events of only one such pod, since the others are likely alike, and does so ever less often.
    """

    def __init__(self, events: EventReader, namespace: str) -> None:
        self._events, self._namespace = events, namespace
        self._uid: str | None = None
        self._since = self._next_at = 0.0
        self._blockers: dict[str, Cause] = {}

    @property
    def requeue_after_seconds(self) -> float:
        return self._next_at - time.monotonic() if self._uid else math.inf

    def reset(self) -> None:
        self._uid, self._blockers = None, {}

    async def blockers(self, pods: list[CachedPod]) -> dict[str, Cause]:
        pod = min((pod for pod in pods if pod.is_being_set_up), key=lambda pod: pod.worker.name, default=None)
        now = time.monotonic()
        if (uid := pod.uid if pod else None) != self._uid:
            self._uid, self._since, self._next_at, self._blockers = uid, now, now + _MIN_READ_INTERVAL_SECONDS, {}
        if pod and now >= self._next_at:
            self._next_at = now + min(60, max(_MIN_READ_INTERVAL_SECONDS, (now - self._since) / 4)) * random.uniform(
                1, 1.5
            )
            with suppress(ApiError):
                if (events := await self._events.read_unless_busy(self._namespace, pod.uid)) is not None:
                    self._blockers = _blocker_in(events, pod.worker.name)
        return self._blockers


def _blocker_in(events: list[Manifest], name: str) -> dict[str, Cause]:
    # Only the last event counts. Any later one from the kubelet, such as Pulling, means that the setup has got further.
    from_kubelet = (event for event in events if event.get("reason") not in ("Scheduled", "FailedScheduling"))
    last = max(from_kubelet, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)
    if not last or last.get("reason") not in _SETUP_FAILURE_REASONS:
        return {}
    message = f"{title(name)} cannot start: {last.get('message', '')}"[:MAX_MESSAGE_LENGTH]
    return {name: Cause(kind="Waiting", reason=last["reason"], message=message)}
