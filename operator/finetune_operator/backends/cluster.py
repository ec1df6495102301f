"""A job's workers as pods. It goes by the cache while all is as expected, and reads live whenever something is not."""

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
from finetune_api.status import Cause, Status
from finetune_operator.backends.agents import Agents
from finetune_operator.backends.cache import Cache, KnownPod
from finetune_operator.backends.cluster_writes import ClusterWrites, Refused
from finetune_operator.backends.diagnosis import CLAIM_MISSING, Claims, Events, SetUpWatch
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.backends.pod_lists import PodLists
from finetune_operator.lifecycle.decision import Action, Event
from finetune_operator.lifecycle.parent import is_current
from finetune_operator.lifecycle.seen import Seen, Worker
from finetune_operator.manifests import Manifest
from finetune_operator.manifests.event import job_event
from finetune_operator.manifests.platform import Platform

log = logging.getLogger(__name__)

# A watch gives no event for what is deleted while it reconnects.
_RESYNC_SECONDS, _RESYNC_SECONDS_WHEN_OVER = 30, 3600
_CLAIM_SECONDS = 3


@dataclass(frozen=True)
class Cluster:
    """What all jobs' backends share."""

    kube: Kube
    claims: Claims
    events: Events
    pod_lists: PodLists
    platform: Platform
    default_image: str
    gang_patience: timedelta
    # Whether a job is yet to take up the one of this namespace and name as its parent.
    is_awaited: Callable[[str, str], bool]
    # By how much to stretch the times between looks, as there are more jobs.
    stretch: Callable[[], float] = lambda: 1


class ClusterBackend:
    def __init__(self, cluster: Cluster, cache: Cache, agents: Agents, namespace: str, name: str) -> None:
        self._cluster, self._kube, self._cache, self._agents, self._name = cluster, cluster.kube, cache, agents, name
        self._namespace = namespace
        self._jobs_path = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}"
        self._core_path = f"/api/v1/namespaces/{namespace}"
        self._writes = ClusterWrites(cluster.kube, cache, cluster.platform, namespace)
        self._set_up = SetUpWatch(cluster.events, namespace)
        self._refusal: Cause | None = None
        self._claim_trouble: Cause | None = None
        self._read_at = time.monotonic()
        # Jobs that were taken up together must not all be read again together.
        self._share_of_period = random.uniform(0.5, 1)
        self._has_listed = False
        self._confirmed_silent: set[str] = set()

    @property
    def seconds_to_next_look(self) -> float:
        claim = _CLAIM_SECONDS * self._cluster.stretch() if self._claim_trouble else math.inf
        return min(self._seconds_to_resync(), claim, self._set_up.seconds_to_next_look)

    def distrust_cache(self) -> None:
        self._read_at = -math.inf

    def let_go(self) -> None:
        """For a job that is not to be observed."""
        self._agents.follow({})
        self._refusal = self._claim_trouble = None
        self._set_up.forget()

    async def read(self) -> Manifest | None:
        if not self._cache.knows_the_job or self._seconds_to_resync() <= 0:
            before, is_routine = self._cache.job, self._cache.knows_the_job and self._read_at > -math.inf
            if body := await self._kube.find(f"{self._jobs_path}/{self._name}"):
                self._cache.offer_job(body)
            else:
                self._cache.lose_job(before)
            if is_routine:
                self._cache.take_list(await self._cluster.pod_lists.recent(self._namespace, self._name))
            else:
                await self._list_pods()
            self._read_at = time.monotonic()
        return self._cache.job

    async def dequeue_leftovers(self, uid: str | None) -> None:
        """Kueue keeps a deleted job's pods, and its quota, until their group's Workload is deleted too."""
        workers = [pod.worker for pod in self._cache.pods.values() if pod.job_uid != uid]
        for group in {worker.pod_group for worker in workers if worker.gone_at and worker.is_kept}:
            await self._writes.dequeue(str(group))

    async def observe(self, job: FineTuneJob) -> Seen:
        agents, state = self._agents, job.status.lifecycle
        wanted = {*state.roster, *(state.group.members if state.group else ())}
        # A job that has never had a pod needs no list.
        self._has_listed |= not state.incarnation
        if self._has_doubts(job, wanted):
            await self._list_pods()
        is_starting = not state.group and not job.spec.suspend and not _stays_over(job)
        self._claim_trouble = await self._cluster.claims.trouble(job) if is_starting else None
        parent = await self._parent_of(job) if is_starting else None

        pods = {name: pod for name, pod in self._cache.pods.items() if pod.job_uid == job.metadata.uid}
        stuck = await self._set_up.obstacles([pod for name, pod in pods.items() if name in wanted])
        running = (pod.worker for name, pod in pods.items() if name in wanted and pod.worker.state == "running")
        agents.follow({worker.name: (worker.address, AGENT_PORT) for worker in running if worker.address})
        agents.remember_only(wanted)
        agents.reports |= {name: pod.final_report for name, pod in pods.items() if pod.final_report}
        missing_claim = self._claim_trouble if _is_missing(self._claim_trouble) else None
        may_expire = job.spec.ttl_seconds_after_finished is not None
        return Seen(
            {name: self._with_obstacle(pod, missing_claim, stuck) for name, pod in pods.items()},
            dict(agents.reports),
            obstacle=self._refusal or missing_claim,
            default_image=self._cluster.default_image,
            hold=None if missing_claim else self._claim_trouble,
            knows_jobs=True,
            parent=parent,
            is_awaited=may_expire and self._cluster.is_awaited(job.metadata.namespace, self._name),
            gang_patience=self._cluster.gang_patience,
        )

    async def record(self, job: FineTuneJob, status: Status) -> FineTuneJob:
        metadata = job.metadata.model_copy(update={"resource_version": await self.write_status(job.metadata, status)})
        return job.model_copy(update={"metadata": metadata, "status": status})

    async def write_status(self, job: Metadata, status: Status) -> str:
        """Returns the job's new version."""
        metadata = {"name": job.name, "namespace": job.namespace, "resourceVersion": job.resource_version}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status.to_dict()}
        stored = await self._kube.call("PUT", f"{self._jobs_path}/{self._name}/status", body)
        self._cache.offer_job(stored)
        return stored["metadata"]["resourceVersion"]

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        try:
            await self._writes.carry_out(job, actions)
        except Refused as refusal:
            self._refusal = refusal.cause
            raise
        if self._refusal:
            self._refusal = None
            # The status still names it.
            self.distrust_cache()

    async def announce(self, job: FineTuneJob, events: list[Event]) -> None:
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
        is_at_rest = status.get("phase") in ("Succeeded", "Failed", "Suspended")
        period = _RESYNC_SECONDS_WHEN_OVER if is_at_rest else _RESYNC_SECONDS * self._cluster.stretch()
        return self._read_at + period * self._share_of_period - time.monotonic()

    def _has_doubts(self, job: FineTuneJob, wanted: set[str]) -> bool:
        """A pod is taken for gone, and an attempt's end is judged, only on a live read."""
        state, reports = job.status.lifecycle, self._agents.reports
        told = filter(None, map(reports.get, state.group.members if state.group else ()))
        return (
            not self._has_listed
            or not wanted <= self._cache.pods.keys()
            or not self._agents.unreachable.keys() <= self._confirmed_silent
            or any(report.terminating or (report.outcome and report.attempt == job.status.attempt) for report in told)
        )

    async def _list_pods(self) -> None:
        silent = set(self._agents.unreachable)
        self._cache.take_list(await self._cluster.pod_lists.live(self._namespace, self._name))
        self._has_listed, self._confirmed_silent = True, silent

    async def _parent_of(self, job: FineTuneJob) -> FineTuneJob | None:
        name, known = job.spec.model.from_job, job.status.lifecycle.parent
        if name and not is_current(known, job):
            with suppress(ValidationError):
                return FineTuneJob.model_validate(await self._kube.find(f"{self._jobs_path}/{name}"))
        return None

    def _with_obstacle(self, pod: KnownPod, missing_claim: Cause | None, stuck: dict[str, Cause]) -> Worker:
        worker = pod.worker
        obstacle = worker.obstacle or stuck.get(worker.name) or self._agents.unreachable.get(worker.name)
        if missing_claim and worker.state == "pending":
            also = f" {obstacle.message}" if obstacle else ""
            obstacle = missing_claim.model_copy(update={"message": missing_claim.message + also})
        return worker if obstacle is worker.obstacle else replace(worker, obstacle=obstacle)


def _is_missing(trouble: Cause | None) -> bool:
    return trouble is not None and trouble.reason == CLAIM_MISSING


def _stays_over(job: FineTuneJob) -> bool:
    is_edited = job.metadata.generation != job.status.observed_generation
    return job.status.phase == "Succeeded" or (job.status.phase == "Failed" and not is_edited)
