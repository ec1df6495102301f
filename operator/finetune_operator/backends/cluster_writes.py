"""Carries a pass's actions out on the API server, and enters the answers in the cache."""

import asyncio

from finetune_api import API_VERSION, PLURAL
from finetune_api.job import FineTuneJob
from finetune_api.messages import ASSIGNMENT_ANNOTATION, MAX_MESSAGE_LENGTH
from finetune_api.status import Cause
from finetune_operator.backends.cache import Cache
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.lifecycle.decision import Action, Assign, Create, Delete, Dequeue, Expire
from finetune_operator.lifecycle.seen import CHANGE_REFUSED
from finetune_operator.manifests import Manifest, kueue
from finetune_operator.manifests.network_policy import network_policy
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import BadTemplate, worker_pod

# For one job, so that one whose pods wait on a slow webhook leaves room for the others.
_CONCURRENT_CALLS = 8
# A webhook that is down gives 500.
_REFUSALS = (400, 403, 404, 413, 422, 500)


class Refused(Exception):
    """The API server will not make a change as things stand. The next pass says why in the status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(kind="Waiting", reason=reason, message=message[:MAX_MESSAGE_LENGTH])


class Outdated(Exception):
    """An action has found the cluster otherwise than the cache has it."""


class ClusterWrites:
    def __init__(self, kube: Kube, cache: Cache, platform: Platform, namespace: str) -> None:
        self._kube, self._cache, self._platform, self._namespace = kube, cache, platform, namespace
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        # The UID of the job whose NetworkPolicy is known to exist.
        self._guarded: str | None = None

    async def carry_out(self, job: FineTuneJob, actions: list[Action]) -> None:
        # Deletions before creations: they free the quota, and there are never too many pods.
        for kind in (Expire, Dequeue, Assign, Delete, Create):
            chosen = [action for action in actions if isinstance(action, kind)]
            if chosen and kind is Create:
                await self._guard(job)
            for start in range(0, len(chosen), _CONCURRENT_CALLS):
                calls = (self._carry_out(job, action) for action in chosen[start : start + _CONCURRENT_CALLS])
                for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                    raise error

    async def dequeue(self, pod_group: str) -> None:
        for version in kueue.API_VERSIONS:
            if await self._unless_gone("DELETE", f"/apis/{version}/namespaces/{self._namespace}/workloads/{pod_group}"):
                return

    async def _carry_out(self, job: FineTuneJob, action: Action) -> None:
        match action:
            case Create():
                await self._create(job, action)
            case Assign(name, assignment):
                patch = {"metadata": {"annotations": {ASSIGNMENT_ANNOTATION: assignment.to_json()}}}
                await self._change("PATCH", name, patch)
            case Delete(name):
                await self._change("DELETE", name)
            case Dequeue(pod_group):
                await self.dequeue(pod_group)
            case Expire():
                # Not if it has been edited since, which may start it again.
                known = {"uid": job.metadata.uid, "resourceVersion": job.metadata.resource_version}
                path = f"/apis/{API_VERSION}/namespaces/{self._namespace}/{PLURAL}/{job.metadata.name}"
                await self._unless_gone("DELETE", path, {"preconditions": known, "propagationPolicy": "Background"})

    async def _create(self, job: FineTuneJob, action: Create) -> None:
        try:
            self._enter(await self._kube.create(self._pods, lambda: worker_pod(job, action, self._platform)))
        except BadTemplate as problem:
            raise Refused("PodRefused", f"workers.podTemplate: {problem}") from None
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            reason = "QuotaExceeded" if "exceeded quota" in str(error) else "PodRefused"
            raise Refused(reason, f"A worker's pod cannot be created: {error}") from None

    async def _change(self, method: str, name: str, patch: Manifest | None = None) -> None:
        try:
            self._enter(await self._unless_gone(method, f"{self._pods}/{name}", patch))
        except ApiError as error:
            if error.status not in _REFUSALS:
                raise
            raise Refused(CHANGE_REFUSED, f"Worker {name} cannot be given its order, or deleted: {error}") from None

    async def _guard(self, job: FineTuneJob) -> None:
        """Before any pod, so that none is ever open to other tenants."""
        if self._platform.network_policy.enabled and self._guarded != job.metadata.uid:
            path = f"/apis/networking.k8s.io/v1/namespaces/{self._namespace}/networkpolicies"
            try:
                await self._kube.create(path, lambda: network_policy(job, self._platform))
            except ApiError as error:
                if error.status in _REFUSALS:
                    raise Refused("PolicyRefused", f"The job's NetworkPolicy cannot be created: {error}") from None
                if error.reason != "AlreadyExists":
                    raise
            self._guarded = job.metadata.uid

    async def _unless_gone(self, method: str, path: str, body: Manifest | None = None) -> Manifest | None:
        try:
            return await self._kube.call(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _enter(self, pod: Manifest | None) -> None:
        if not pod:
            raise Outdated
        if pod.get("kind") == "Pod":
            self._cache.offer_pod(pod)
