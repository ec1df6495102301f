"""The backend that runs a job's workers as pods.

It reads from the cache while everything is as expected, and from the API server whenever something is not.
"""

import logging
import math
import random
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta

from pydantic import ValidationError

from finetune_api import API_VERSION, KIND, PLURAL
from finetune_api.job import FineTuneJob, Metadata
from finetune_api.messages import AGENT_PORT
from finetune_api.status import Cause, Parent, Status
from finetune_operator.backends.agents import AgentPoller
from finetune_operator.backends.cache import CachedPod, JobCache
from finetune_operator.backends.cluster_writes import ClusterWriter, WriteRefused
from finetune_operator.backends.diagnosis import CLAIM_MISSING, ClaimChecker, EventReader, PodSetupMonitor
from finetune_operator.backends.kube import ApiError, KubeClient
from finetune_operator.backends.pod_lists import PodLister
from finetune_operator.backends.usage_counter import UsageCounter
from finetune_operator.lifecycle.decision import Action, Event
from finetune_operator.lifecycle.observed import ObservedState, Worker
from finetune_operator.lifecycle.parent_job import continued_name, is_current
from finetune_operator.lifecycle.roles import wanted_names
from finetune_operator.manifests import Manifest
from finetune_operator.manifests.event import job_event
from finetune_operator.manifests.overlays import profile_problem
from finetune_operator.manifests.platform import Platform

log = logging.getLogger(__name__)

# The cache is resynced periodically, because a watch gives no event for what is deleted while it reconnects.
_RESYNC_SECONDS, _INACTIVE_RESYNC_SECONDS = 30, 3600
# Claims are not watched, so a job with an unusable claim checks it again at this interval.
_CLAIM_POLL_SECONDS = 3


@dataclass(frozen=True)
class ClusterContext:
    """The clients and the configuration that the backends of all jobs share."""

    kube: KubeClient
    claims: ClaimChecker
    events: EventReader
    pod_lister: PodLister
    platform: Platform
    default_image: str
    gang_timeout: timedelta
    # Given a job's namespace and name, this tells whether another job still needs it for model.fromJob.
    has_waiting_dependents: Callable[[str, str], bool]
    # This returns the factor by which resync and retry intervals grow with the number of jobs.
    interval_scale: Callable[[], float] = lambda: 1


class ClusterBackend:
    def __init__(
        self, cluster: ClusterContext, cache: JobCache, agents: AgentPoller, namespace: str, name: str
    ) -> None:
        self._cluster, self._kube, self._cache, self._agents, self._name = cluster, cluster.kube, cache, agents, name
        self._namespace = namespace
        self._jobs_path = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"
        self._core_path = f"/api/v1/namespaces/{namespace}"
        self._writer = ClusterWriter(cluster.kube, cache, cluster.platform, namespace)
        self._setup_monitor = PodSetupMonitor(cluster.events, namespace)
        self._usage_counter = UsageCounter(namespace)
        self._refusal: Cause | None = None
        self._claim_problem: Cause | None = None
        self._synced_at = time.monotonic()
        # The jitter keeps jobs that were first seen together from all being resynced together.
        self._resync_jitter = random.uniform(0.5, 1)
        self._has_listed = False
        # These workers were already unreachable at the last live list, so they call for no further one.
        self._confirmed_unreachable: set[str] = set()

    @property
    def requeue_after_seconds(self) -> float:
        claim = _CLAIM_POLL_SECONDS * self._cluster.interval_scale() if self._claim_problem else math.inf
        return min(self._seconds_to_resync(), claim, self._setup_monitor.requeue_after_seconds)

    def invalidate_cache(self) -> None:
        """Makes the next reconcile read the job and its pods from the API server."""
        self._synced_at = -math.inf

    def stop_observing(self) -> None:
        """Stops all polling for a job that is deleted or invalid."""
        self._agents.set_targets({})
        self._refusal = self._claim_problem = None
        self._setup_monitor.reset()

    async def read_job(self) -> Manifest | None:
        """Returns the job from the cache, after resyncing the job and its pods if that is due."""
        if not self._cache.has_synced or self._seconds_to_resync() <= 0:
            before, is_periodic = self._cache.job, self._cache.has_synced and self._synced_at > -math.inf
            if body := await self._kube.find(f"{self._jobs_path}/{self._name}"):
                self._cache.update_job(body)
            else:
                self._cache.mark_job_missing(before)
            if is_periodic:
                self._cache.replace_pods(await self._cluster.pod_lister.recent(self._namespace, self._name))
            else:
                await self._list_pods()
            self._synced_at = time.monotonic()
        return self._cache.job

    async def delete_orphaned_workloads(self, uid: str | None) -> None:
        """Deletes the Workloads of pods whose job is gone, which are those of any job UID but `uid`.

        Kueue keeps a deleted job's pods, and its quota, until their group's Workload is deleted too.
        """
        workers = [pod.worker for pod in self._cache.pods.values() if pod.job_uid != uid]
        for group in {each.pod_group for each in workers if each.deletion_timestamp and each.has_kueue_finalizer}:
            await self._writer.delete_workload(str(group))

    async def observe(self, job: FineTuneJob) -> ObservedState:
        agents, lifecycle = self._agents, job.status.lifecycle
        desired = wanted_names(job.status)
        # A job that has never had a pod needs no list.
        self._has_listed |= not lifecycle.incarnation
        if self._needs_live_list(job, desired):
            await self._list_pods()
        is_starting = not lifecycle.group and not job.spec.suspend and not _stays_finished(job)
        self._claim_problem = await self._cluster.claims.check(job) if is_starting else None
        parent = await self._find_parent_job(job, job.spec.model.from_job, lifecycle.parent) if is_starting else None
        continued = await self._find_parent_job(job, continued_name(job), lifecycle.continued) if is_starting else None
        platform = self._cluster.platform
        bad_profile = profile_problem(job, platform) if not _stays_finished(job) else None

        pods = {name: pod for name, pod in self._cache.pods.items() if pod.job_uid == job.metadata.uid}
        wanted = [pod for name, pod in pods.items() if name in desired]
        setup_blockers = await self._setup_monitor.blockers(wanted)
        unbound = await self._cluster.claims.describe_unbound(self._namespace, wanted)
        running = (pod.worker for name, pod in pods.items() if name in desired and pod.worker.state == "running")
        agents.set_targets({worker.name: (worker.address, AGENT_PORT) for worker in running if worker.address})
        agents.retain_reports(desired)
        agents.reports |= {name: pod.final_report for name, pod in pods.items() if pod.final_report}
        missing_claim = self._claim_problem if _is_claim_missing(self._claim_problem) else None
        has_ttl = job.spec.ttl_seconds_after_finished is not None
        has_waiting_dependents = has_ttl and self._cluster.has_waiting_dependents(job.metadata.namespace, self._name)
        return ObservedState(
            {name: self._with_blocker(pod, missing_claim, unbound, setup_blockers) for name, pod in pods.items()},
            dict(agents.reports),
            blocker=self._refusal or missing_claim,
            default_image=self._cluster.default_image,
            chart_defaults=platform.digest_for(job.spec.workers.profile),
            platform=platform.published_for(job.spec.workers.profile),
            unmet_precondition=bad_profile or (None if missing_claim else self._claim_problem),
            can_look_up_jobs=True,
            parent_job=parent,
            continued_job=continued,
            has_waiting_dependents=has_waiting_dependents,
            gang_timeout=self._cluster.gang_timeout,
            silences=dict(agents.silences),
            vllm_image=platform.vllm_image,
        )

    async def record(self, job: FineTuneJob, status: Status) -> FineTuneJob:
        stored = await self.write_status(job.metadata, status)
        # An older CRD drops the usage, which would then be counted anew in every reconcile.
        if "usage" in stored["status"]:
            self._usage_counter.add(job, status)
        metadata = job.metadata.model_copy(update={"resource_version": stored["metadata"]["resourceVersion"]})
        return job.model_copy(update={"metadata": metadata, "status": status})

    async def write_status(self, job: Metadata, status: Status) -> Manifest:
        """Writes the status unless the job has changed since it was read, and returns the job as stored."""
        metadata = {"name": job.name, "namespace": job.namespace, "resourceVersion": job.resource_version}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status.to_dict()}
        stored = await self._kube.call("PUT", f"{self._jobs_path}/{self._name}/status", body)
        self._cache.update_job(stored)
        return stored

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        try:
            await self._writer.apply(job, actions)
        except WriteRefused as refusal:
            self._refusal = refusal.cause
            raise
        if self._refusal:
            self._refusal = None
            # The status still names the refusal, so the job needs another reconcile at once.
            self.invalidate_cache()

    async def emit_events(self, job: FineTuneJob, events: list[Event]) -> None:
        for event in events:
            log.info("%s", event.reason, extra={"namespace": job.metadata.namespace, "job": job.metadata.name})
            try:
                await self._kube.call(
                    "POST", f"{self._core_path}/events", job_event(job.metadata, event, datetime.now(UTC))
                )
            except ApiError as error:
                log.warning("An event was not recorded: %s", error)

    def _seconds_to_resync(self) -> float:
        status = (self._cache.job or {}).get("status", {})
        is_inactive = status.get("phase") in ("Succeeded", "Failed", "Suspended")
        period = _INACTIVE_RESYNC_SECONDS if is_inactive else _RESYNC_SECONDS * self._cluster.interval_scale()
        return self._synced_at + period * self._resync_jitter - time.monotonic()

    def _needs_live_list(self, job: FineTuneJob, desired: set[str]) -> bool:
        """Whether the pods must be listed live. The cache alone never decides that a pod or an attempt has ended."""
        lifecycle, reports = job.status.lifecycle, self._agents.reports
        member_reports = filter(None, map(reports.get, lifecycle.group.members if lifecycle.group else ()))
        return (
            not self._has_listed
            or not desired <= self._cache.pods.keys()
            or not self._agents.unreachable.keys() <= self._confirmed_unreachable
            or any(each.terminating or (each.outcome and each.attempt == job.status.attempt) for each in member_reports)
        )

    async def _list_pods(self) -> None:
        unreachable = set(self._agents.unreachable)
        self._cache.replace_pods(await self._cluster.pod_lister.live(self._namespace, self._name))
        self._has_listed, self._confirmed_unreachable = True, unreachable

    async def _find_parent_job(self, job: FineTuneJob, name: str | None, recorded: Parent | None) -> FineTuneJob | None:
        if name and not is_current(recorded, name, job):
            with suppress(ValidationError):
                return FineTuneJob.model_validate(await self._kube.find(f"{self._jobs_path}/{name}"))
        return None

    def _with_blocker(
        self, pod: CachedPod, missing_claim: Cause | None, unbound: str, setup_blockers: dict[str, Cause]
    ) -> Worker:
        worker = pod.worker
        blocker = worker.blocker or setup_blockers.get(worker.name) or self._agents.unreachable.get(worker.name)
        if missing_claim and worker.state == "pending":
            also = f" {blocker.message}" if blocker else ""
            blocker = missing_claim.model_copy(update={"message": missing_claim.message + also})
        elif unbound and blocker and not worker.node:
            blocker = blocker.model_copy(update={"message": f"{unbound} {blocker.message}"})
        return worker if blocker is worker.blocker else replace(worker, blocker=blocker)


def _is_claim_missing(problem: Cause | None) -> bool:
    return problem is not None and problem.reason == CLAIM_MISSING


def _stays_finished(job: FineTuneJob) -> bool:
    """Whether the job is finished and no edit is about to restart it."""
    is_edited = job.metadata.generation != job.status.observed_generation
    return job.status.phase == "Succeeded" or (job.status.phase == "Failed" and not is_edited)
