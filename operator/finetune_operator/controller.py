"""Runs a reconcile loop for each job in an asyncio task of its own, so that a slow or failing job delays no other."""

import asyncio
import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import aiohttp
from prometheus_client import Counter, Histogram
from pydantic import ValidationError

from finetune_api.job import FineTuneJob, Metadata
from finetune_api.problems import describe
from finetune_api.status import Status
from finetune_operator.backends.agents import AgentClient, AgentPoller
from finetune_operator.backends.cache import JobCache
from finetune_operator.backends.cluster import ClusterBackend, ClusterContext
from finetune_operator.backends.cluster_writes import StaleCache, WriteRefused
from finetune_operator.backends.diagnosis import ClaimChecker, EventReader
from finetune_operator.backends.kube import ApiError, KubeClient
from finetune_operator.backends.pod_lists import PodLister
from finetune_operator.lifecycle import phases, validation
from finetune_operator.manifests import JOB_NAME_LABEL, Manifest
from finetune_operator.reconcile import reconcile, wait_for_requeue
from finetune_operator.settings import OperatorSettings

log = logging.getLogger(__name__)

# A job is identified by its namespace and its name.
JobKey = tuple[str, str]

_MAX_RETRY_SECONDS = 5
# Beyond this many jobs, resyncs and retries become less frequent, so that the load on the API server stays level.
_MANY_JOBS = 200
_RECONCILES = Counter("finetune_operator_passes", "Reconciles of jobs.", ("result",))
_RECONCILE_SECONDS = Histogram("finetune_operator_pass_seconds", "The time that a reconcile takes, its calls included.")


@dataclass
class _TrackedJob:
    """The controller's in-memory state for one job: its cache, and the task that reconciles it."""

    cache: JobCache = field(default_factory=JobCache)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Controller:
    """Caches every watched job and pod, and reconciles the jobs while this operator replica is the leader."""

    def __init__(self, kube: KubeClient, client: AgentClient, settings: OperatorSettings) -> None:
        self._client = client
        self._jobs: dict[JobKey, _TrackedJob] = {}
        # The parents whose run folders a job has not yet recorded. Only jobs that have any are here.
        self._awaited: dict[JobKey, set[str]] = {}
        self._cluster = ClusterContext(
            kube,
            ClaimChecker(kube),
            EventReader(kube),
            PodLister(kube),
            settings.platform,
            settings.worker_image,
            timedelta(seconds=settings.gang_seconds),
            self._has_waiting_dependents,
            interval_scale=lambda: max(1, len(self._jobs) / _MANY_JOBS),
        )
        self.is_leader = False

    def statuses(self) -> Iterator[tuple[JobKey, Manifest]]:
        return ((key, tracked.cache.job.get("status", {})) for key, tracked in self._jobs.items() if tracked.cache.job)

    def job_changed(self, body: Manifest, deleted: bool) -> None:
        key = body["metadata"]["namespace"], body["metadata"]["name"]
        tracked = self._jobs.setdefault(key, _TrackedJob())
        self._enqueue(key, tracked, tracked.cache.update_job(body, deleted))
        # The watch event of the operator's own write is not new to the cache, but the job's dependents must see it.
        self._awaited.pop(key, None)
        if not deleted and (names := _awaited_parents(body)):
            self._awaited[key] = names
        for dependent in self._waiting_for(*key) & self._jobs.keys():
            self._jobs[dependent].wake.set()
        for name in _parents(body).values():
            parent = self._jobs.get((key[0], name))
            if parent and parent.cache.job and "ttlSecondsAfterFinished" in parent.cache.job["spec"]:
                parent.wake.set()

    def pod_changed(self, pod: Manifest, deleted: bool) -> None:
        key = pod["metadata"]["namespace"], pod["metadata"]["labels"][JOB_NAME_LABEL]
        if not key[1]:
            return
        tracked = self._jobs.setdefault(key, _TrackedJob())
        self._enqueue(key, tracked, tracked.cache.update_pod(pod, deleted))

    async def run_as_leader(self) -> None:
        """Reconciles all jobs until this coroutine is cancelled."""
        log.info("This replica leads.")
        self.is_leader = True
        try:
            for key, tracked in list(self._jobs.items()):
                self._enqueue(key, tracked, changed=True)
            await asyncio.Event().wait()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self.is_leader = False
        tasks = [tracked.task for tracked in self._jobs.values() if tracked.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _has_waiting_dependents(self, namespace: str, name: str) -> bool:
        """Whether another job names this one as its parent, has not yet recorded its run folder, and has not failed."""
        jobs = (self._jobs[key].cache.job for key in self._waiting_for(namespace, name) & self._jobs.keys())
        return any(job and job.get("status", {}).get("phase") != "Failed" for job in jobs)

    def _waiting_for(self, namespace: str, name: str) -> set[JobKey]:
        return {key for key, names in self._awaited.items() if key[0] == namespace and name in names}

    def _enqueue(self, key: JobKey, tracked: _TrackedJob, changed: bool) -> None:
        """Wakes or starts the job's reconcile loop, or forgets a job of which nothing is left."""
        if tracked.task and not tracked.task.done():
            if changed:
                tracked.wake.set()
        elif not tracked.cache.job and not tracked.cache.pods:
            del self._jobs[key]
        elif self.is_leader:
            tracked.task = asyncio.create_task(self._reconcile_loop(key, tracked))

    async def _reconcile_loop(self, key: JobKey, tracked: _TrackedJob) -> None:
        agents = AgentPoller(self._client, tracked.wake.set)
        backend = ClusterBackend(self._cluster, tracked.cache, agents, *key)
        errors = 0
        try:
            while tracked.cache.job or tracked.cache.pods:
                tracked.wake.clear()
                try:
                    with _RECONCILE_SECONDS.time():
                        requeue_at = await reconcile_job(backend)
                    max_seconds, errors = backend.requeue_after_seconds, 0
                    _RECONCILES.labels("ok").inc()
                except Exception as error:
                    _log_and_count_error(key, error)
                    backend.invalidate_cache()
                    errors += 1
                    max_retry_seconds = _MAX_RETRY_SECONDS * self._cluster.interval_scale()
                    requeue_at, max_seconds = None, min(max_retry_seconds, 0.05 * 2 ** min(errors, 10))
                exists = tracked.cache.job or tracked.cache.pods
                await wait_for_requeue(tracked.wake, requeue_at, max_seconds if exists else 0)
            del self._jobs[key]
        finally:
            agents.set_targets({})


def _parents(job: Manifest) -> dict[str, str]:
    """Returns the names of a job's parents, each under the key of `status.lifecycle` that records it."""
    spec = job["spec"]
    names = {"parent": spec.get("model", {}).get("fromJob"), "continued": spec.get("continueFrom", {}).get("job")}
    return {key: name for key, name in names.items() if name}


def _awaited_parents(job: Manifest) -> set[str]:
    recorded = job.get("status", {}).get("lifecycle", {})
    return {name for key, name in _parents(job).items() if key not in recorded}


async def reconcile_job(backend: ClusterBackend) -> datetime | None:
    """Reads, validates and reconciles one job of the cluster, and returns when to reconcile it again."""
    body = await backend.read_job()
    if not body or body["metadata"].get("deletionTimestamp"):
        backend.stop_observing()
        await backend.delete_orphaned_workloads(None)
        return None
    await backend.delete_orphaned_workloads(body["metadata"]["uid"])
    try:
        job = FineTuneJob.model_validate(body)
    except ValidationError as error:
        backend.stop_observing()
        await _fail_invalid_job(body, describe(error, FineTuneJob), backend)
        return None
    return (await reconcile(job, backend)).requeue_at


async def _fail_invalid_job(body: Manifest, problem: str, backend: ClusterBackend) -> None:
    """Fails a job that is invalid for this release, though another CRD admitted it. Its workers are left alone."""
    metadata = Metadata.model_validate(body["metadata"])
    before = Status.model_validate(body.get("status", {}))
    status = before.model_copy(deep=True)
    status.observed_generation = metadata.generation
    phases.set_phase(status, ("Failed", validation.INVALID_SPEC, problem), datetime.now(UTC))
    if status != before and before.phase != "Succeeded":
        await backend.write_status(metadata, status)


def _log_and_count_error(key: JobKey, error: Exception) -> None:
    job = {"namespace": key[0], "job": key[1]}
    is_expected = isinstance(error, WriteRefused | StaleCache) or (isinstance(error, ApiError) and error.status == 409)
    _RECONCILES.labels("retry" if is_expected else "error").inc()
    if is_expected:
        log.debug("The reconcile will be retried: %r", error, extra=job)
    elif isinstance(error, ApiError | aiohttp.ClientError | TimeoutError):
        log.warning("A call to the API server failed, and will be made again: %r", error, extra=job)
    else:
        log.error("The reconcile failed, and will be retried.", exc_info=error, extra=job)
