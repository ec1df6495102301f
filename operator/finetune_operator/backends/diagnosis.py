"""Obstacles that no pod's status shows: a claim that will not do, and a volume or a network that cannot be set up."""

import asyncio
import math
import random
import time
from contextlib import suppress
from urllib.parse import quote

from finetune_api.job import FineTuneJob
from finetune_api.messages import MAX_MESSAGE_LENGTH
from finetune_api.status import Cause
from finetune_operator.backends.cache import KnownPod
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.manifests import Manifest

CLAIM_MISSING = "ClaimMissing"
_FRESH_SECONDS = 2
_SET_UP_FAULTS = ("FailedMount", "FailedAttachVolume", "FailedMapVolume", "FailedCreatePodSandBox")


class Claims:
    """Shared by all jobs, many of which name the same claim."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._reads: dict[str, asyncio.Task[Manifest | None]] = {}

    async def trouble(self, job: FineTuneJob) -> Cause | None:
        if not job.spec.storage or not (name := job.spec.storage.claim_name):
            return None
        try:
            claim = await self._read(f"/api/v1/namespaces/{job.metadata.namespace}/persistentvolumeclaims", name)
        except ApiError as error:
            # Under the rights of an earlier chart. The pods will tell, if less plainly.
            if error.status != 403:
                raise
            return None
        if not claim:
            message = f"storage.claimName {name}: there is no such PersistentVolumeClaim in this namespace. Create it."
            return Cause(kind="Waiting", reason=CLAIM_MISSING, message=message)
        modes = claim["spec"].get("accessModes", [])
        # A job that has trained on it may have all its pods on one node, which works.
        if job.spec.workers.nodes > 1 and "ReadWriteMany" not in modes and not job.status.run_id:
            message = (
                f"The claim {name} is {' and '.join(modes)}, but {job.spec.workers.nodes} nodes have to write to it. "
                "Use a ReadWriteMany claim, storage.uri, or one node."
            )
            return Cause(kind="Waiting", reason="ClaimNotShared", message=message)
        return None

    async def _read(self, claims: str, name: str) -> Manifest | None:
        async def read() -> Manifest | None:
            try:
                # The name is a user's text, and must not shape the path.
                found = await self._kube.call("GET", f"{claims}/{quote(name, safe='')}")
            except ApiError as error:
                if error.status not in (400, 404):
                    raise
                return None
            finally:
                asyncio.get_running_loop().call_later(_FRESH_SECONDS, self._reads.pop, key)
            return found

        if (key := f"{claims}/{name}") not in self._reads:
            self._reads[key] = asyncio.create_task(read())
        return await asyncio.shield(self._reads[key])


class Events:
    """Shared by all jobs, since each read makes the API server go through all of a namespace's events."""

    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._busy: set[str] = set()

    async def unless_busy(self, namespace: str, uid: str) -> list[Manifest] | None:
        """Waiting for a turn would hold up the job's pass."""
        if namespace in self._busy:
            return None
        self._busy.add(namespace)
        try:
            path = f"/api/v1/namespaces/{namespace}/events"
            return (await self._kube.call("GET", path, fieldSelector=f"involvedObject.uid={uid}"))["items"]
        finally:
            self._busy.remove(namespace)


class SetUpWatch:
    """Reads the events of one of a job's pods that are being set up, ever less often. The others are likely alike."""

    def __init__(self, events: Events, namespace: str) -> None:
        self._events, self._namespace = events, namespace
        self._uid: str | None = None
        self._since = self._next_at = 0.0
        self._found: dict[str, Cause] = {}

    @property
    def seconds_to_next_look(self) -> float:
        return self._next_at - time.monotonic() if self._uid else math.inf

    def forget(self) -> None:
        self._uid, self._found = None, {}

    async def obstacles(self, pods: list[KnownPod]) -> dict[str, Cause]:
        pod = min((pod for pod in pods if pod.is_being_set_up), key=lambda pod: pod.worker.name, default=None)
        now = time.monotonic()
        if (uid := pod.uid if pod else None) != self._uid:
            self._uid, self._since, self._next_at, self._found = uid, now, now + _FRESH_SECONDS, {}
        if pod and now >= self._next_at:
            self._next_at = now + min(60, max(_FRESH_SECONDS, (now - self._since) / 4)) * random.uniform(1, 1.5)
            with suppress(ApiError):
                if (events := await self._events.unless_busy(self._namespace, pod.uid)) is not None:
                    self._found = _obstacle_in(events, pod.worker.name)
        return self._found


def _obstacle_in(events: list[Manifest], name: str) -> dict[str, Cause]:
    # Any later word from the kubelet, such as that it is pulling the image, means that it has got further.
    own = (event for event in events if event.get("reason") not in ("Scheduled", "FailedScheduling"))
    last = max(own, key=lambda event: int(event["metadata"]["resourceVersion"]), default=None)
    if not last or last.get("reason") not in _SET_UP_FAULTS:
        return {}
    message = f"Worker {name} cannot start: {last.get('message', '')}"[:MAX_MESSAGE_LENGTH]
    return {name: Cause(kind="Waiting", reason=last["reason"], message=message)}
