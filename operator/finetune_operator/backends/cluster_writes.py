"""Applies a reconcile's actions through the API server, and stores the responses in the cache."""

import asyncio
import re
from contextlib import suppress
from dataclasses import replace
from itertools import groupby

from finetune_api import API_VERSION, PLURAL
from finetune_api.job import FineTuneJob
from finetune_api.messages import ASSIGNMENT_ANNOTATION, MAX_MESSAGE_LENGTH
from finetune_api.status import Cause
from finetune_operator.backends.cache import JobCache
from finetune_operator.backends.kube import ApiError, KubeClient
from finetune_operator.backends.quota import never_fits_quota
from finetune_operator.lifecycle import gang, roles
from finetune_operator.lifecycle.decision import (
    Action,
    AssignWorker,
    CreateWorker,
    DeleteJob,
    DeleteWorker,
    DeleteWorkload,
)
from finetune_operator.lifecycle.observed import CHANGE_REFUSED, QUOTA_EXCEEDED
from finetune_operator.manifests import Manifest, kueue
from finetune_operator.manifests.network_policy import network_policy
from finetune_operator.manifests.overlays import misspelt_quantity_in
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import BadTemplate, worker_pod
from finetune_operator.manifests.rollout_pod import rollout_pod

# This limit is for each job, so that a job whose pods wait on a slow webhook leaves room for the others.
_CONCURRENT_CALLS = 8
# These HTTP codes mean that a write was refused. 500 is among them because a webhook that is down causes it.
_REFUSAL_CODES = (400, 403, 404, 413, 422, 500)
_BAD_QUANTITY = re.compile("quantit(y|ies)")


class WriteRefused(Exception):
    """The API server will not make a change as things stand. The next reconcile says why in the status."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.cause = Cause(kind="Waiting", reason=reason, message=message[:MAX_MESSAGE_LENGTH])


class StaleCache(Exception):
    """An action has found that a pod in the cache no longer exists."""


class ClusterWriter:
    def __init__(self, kube: KubeClient, cache: JobCache, platform: Platform, namespace: str) -> None:
        self._kube, self._cache, self._platform, self._namespace = kube, cache, platform, namespace
        self._pods_path = f"/api/v1/namespaces/{namespace}/pods"
        # The NetworkPolicy of the job with this UID is known to exist.
        self._policy_job_uid: str | None = None

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        # Deletions come before creations, so that they free the quota and the job never has too many pods.
        for kind in (DeleteJob, DeleteWorkload, AssignWorker, DeleteWorker, CreateWorker):
            of_kind = [action for action in actions if isinstance(action, kind)]
            if of_kind and kind is CreateWorker:
                await self._ensure_network_policy(job)
            # Pods of different roles are created in the order given, which decides who gets the last of a quota.
            for _, alike in groupby(
                of_kind, lambda each: isinstance(each, CreateWorker) and roles.is_rollout_pod(each.name)
            ):
                await self._apply_together(job, list(alike))

    async def delete_workload(self, pod_group: str) -> None:
        for version in kueue.API_VERSIONS:
            if await self._call_ignoring_not_found(
                "DELETE", f"/apis/{version}/namespaces/{self._namespace}/workloads/{pod_group}"
            ):
                return

    async def _apply_together(self, job: FineTuneJob, actions: list[Action]) -> None:
        for start in range(0, len(actions), _CONCURRENT_CALLS):
            calls = (self._apply_one(job, action) for action in actions[start : start + _CONCURRENT_CALLS])
            for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                raise error

    async def _apply_one(self, job: FineTuneJob, action: Action) -> None:
        match action:
            case CreateWorker():
                await self._create_pod(job, action)
            case AssignWorker(name, assignment):
                patch = {"metadata": {"annotations": {ASSIGNMENT_ANNOTATION: assignment.to_json()}}}
                await self._change_pod("PATCH", name, patch)
            case DeleteWorker(name):
                await self._change_pod("DELETE", name)
            case DeleteWorkload(pod_group):
                await self.delete_workload(pod_group)
            case DeleteJob():
                # The preconditions spare a job that has been edited meanwhile, since an edit may restart it.
                preconditions = {"uid": job.metadata.uid, "resourceVersion": job.metadata.resource_version}
                path = f"/apis/{API_VERSION}/namespaces/{self._namespace}/{PLURAL}/{job.metadata.name}"
                await self._call_ignoring_not_found(
                    "DELETE", path, {"preconditions": preconditions, "propagationPolicy": "Background"}
                )

    async def _create_pod(self, job: FineTuneJob, action: CreateWorker) -> None:
        try:
            self._cache_response(await self._kube.create(self._pods_path, lambda: self._pod(job, action)))
        except BadTemplate as problem:
            raise WriteRefused("PodRefused", str(problem)) from None
        except ApiError as error:
            if error.status not in _REFUSAL_CODES:
                raise
            raise self._refusal_of_pod(job, action, str(error)) from None

    def _pod(self, job: FineTuneJob, action: CreateWorker) -> Manifest:
        return (rollout_pod if roles.is_rollout_pod(action.name) else worker_pod)(job, action, self._platform)

    def _refusal_of_pod(self, job: FineTuneJob, action: CreateWorker, answer: str) -> WriteRefused:
        pod = "A rollout pod" if roles.is_rollout_pod(action.name) else "A worker's pod"
        message = f"{pod} cannot be created: {answer}"
        if "exceeded quota" in answer:
            never = self._never_fits_quota(job, action, answer)
            return WriteRefused(QUOTA_EXCEEDED, f"{never} {message}" if never else message)
        misspelt = misspelt_quantity_in(job, self._platform) if _BAD_QUANTITY.search(answer) else None
        return WriteRefused("PodRefused", misspelt or message)

    def _never_fits_quota(self, job: FineTuneJob, action: CreateWorker, answer: str) -> str | None:
        workers, rollout_pods = gang.fewest_pods(job)
        is_rollout_pod = roles.is_rollout_pod(action.name)
        pods, others = (rollout_pods, workers) if is_rollout_pod else (workers, rollout_pods)
        other_names = (name for name in roles.replica_names(job.status) if roles.is_rollout_pod(name) != is_rollout_pod)
        with suppress(StopIteration, BadTemplate):
            return never_fits_quota(answer, pods, self._pod(job, replace(action, name=next(other_names))), others)
        return never_fits_quota(answer, pods)

    async def _change_pod(self, method: str, name: str, patch: Manifest | None = None) -> None:
        try:
            self._cache_response(await self._call_ignoring_not_found(method, f"{self._pods_path}/{name}", patch))
        except ApiError as error:
            if error.status not in _REFUSAL_CODES:
                raise
            raise WriteRefused(
                CHANGE_REFUSED, f"{roles.title(name)} cannot be given its order, or deleted: {error}"
            ) from None

    async def _ensure_network_policy(self, job: FineTuneJob) -> None:
        """Creates the job's NetworkPolicy before any of its pods, so that no pod is ever open to other tenants."""
        if self._platform.network_policy.enabled and self._policy_job_uid != job.metadata.uid:
            path = f"/apis/networking.k8s.io/v1/namespaces/{self._namespace}/networkpolicies"
            try:
                await self._kube.create(path, lambda: network_policy(job, self._platform))
            except ApiError as error:
                if error.status in _REFUSAL_CODES:
                    raise WriteRefused("PolicyRefused", f"The job's NetworkPolicy cannot be created: {error}") from None
                if error.reason != "AlreadyExists":
                    raise
            self._policy_job_uid = job.metadata.uid

    async def _call_ignoring_not_found(self, method: str, path: str, body: Manifest | None = None) -> Manifest | None:
        try:
            return await self._kube.call(method, path, body)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    def _cache_response(self, pod: Manifest | None) -> None:
        if not pod:
            raise StaleCache
        if pod.get("kind") == "Pod":
            self._cache.update_pod(pod)
