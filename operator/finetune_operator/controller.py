"""Keeps one task per job, which makes a pass whenever it is woken. One job's trouble never holds up another."""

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
from finetune_operator.backends.agents import AgentClient, Agents
from finetune_operator.backends.cache import Cache
from finetune_operator.backends.cluster import Cluster, ClusterBackend
from finetune_operator.backends.cluster_writes import Outdated, Refused
from finetune_operator.backends.diagnosis import Claims, Events
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.backends.pod_lists import PodLists
from finetune_operator.lifecycle import bounds, phases
from finetune_operator.manifests import JOB_NAME_LABEL, Manifest
from finetune_operator.reconcile import reconcile, rest
from finetune_operator.settings import Settings

log = logging.getLogger(__name__)

Key = tuple[str, str]

_LONGEST_RETRY_SECONDS = 5
# Beyond this many, each is looked at less often without a reason, so that the API server's load stays level.
_MANY_JOBS = 200
_PASSES = Counter("finetune_operator_passes", "Passes over jobs.", ("result",))
_PASS_SECONDS = Histogram("finetune_operator_pass_seconds", "The time that a pass takes, its calls included.")


@dataclass
class _Entry:
    cache: Cache = field(default_factory=Cache)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    task: asyncio.Task[None] | None = None


class Controller:
    def __init__(self, kube: Kube, client: AgentClient, settings: Settings) -> None:
        self._client = client
        self._entries: dict[Key, _Entry] = {}
        self._cluster = Cluster(
            kube,
            Claims(kube),
            Events(kube),
            PodLists(kube),
            settings.platform,
            settings.worker_image,
            timedelta(seconds=settings.gang_seconds),
            self._is_awaited,
            stretch=lambda: max(1, len(self._entries) / _MANY_JOBS),
        )
        self.leads = False

    def statuses(self) -> Iterator[tuple[Key, Manifest]]:
        return ((key, entry.cache.job.get("status", {})) for key, entry in self._entries.items() if entry.cache.job)

    def job_changed(self, body: Manifest, deleted: bool) -> None:
        key = body["metadata"]["namespace"], body["metadata"]["name"]
        entry = self._entries.setdefault(key, _Entry())
        self._after_change(key, entry, entry.cache.offer_job(body, deleted))
        # Its own writes are no news to a job's task, but they are to a job that waits for it.
        if body.get("status", {}).get("phase") != "Running":
            for other_key, other in self._entries.items():
                if other_key[0] == key[0] and other.cache.job and _parent_of(other.cache.job) == key[1]:
                    other.wake.set()
        parent = self._entries.get((key[0], _parent_of(body) or ""))
        if parent and parent.cache.job and "ttlSecondsAfterFinished" in parent.cache.job["spec"]:
            parent.wake.set()

    def pod_changed(self, pod: Manifest, deleted: bool) -> None:
        key = pod["metadata"]["namespace"], pod["metadata"]["labels"][JOB_NAME_LABEL]
        if not key[1]:
            return
        entry = self._entries.setdefault(key, _Entry())
        self._after_change(key, entry, entry.cache.offer_pod(pod, deleted))

    async def lead(self) -> None:
        """Drives the jobs until it is cancelled."""
        log.info("This replica leads.")
        self.leads = True
        try:
            for key, entry in list(self._entries.items()):
                self._after_change(key, entry, is_news=True)
            await asyncio.Event().wait()
        finally:
            await self.aclose()

    async def aclose(self) -> None:
        self.leads = False
        tasks = [entry.task for entry in self._entries.values() if entry.task]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _is_awaited(self, namespace: str, name: str) -> bool:
        jobs = (entry.cache.job for key, entry in self._entries.items() if key[0] == namespace and entry.cache.job)
        children = (job.get("status", {}) for job in jobs if _parent_of(job) == name)
        return any(child.get("phase") != "Failed" and "parent" not in child.get("lifecycle", {}) for child in children)

    def _after_change(self, key: Key, entry: _Entry, is_news: bool) -> None:
        if entry.task and not entry.task.done():
            if is_news:
                entry.wake.set()
        elif not entry.cache.job and not entry.cache.pods:
            del self._entries[key]
        elif self.leads:
            entry.task = asyncio.create_task(self._drive(key, entry))

    async def _drive(self, key: Key, entry: _Entry) -> None:
        agents = Agents(self._client, entry.wake.set)
        backend = ClusterBackend(self._cluster, entry.cache, agents, *key)
        errors = 0
        try:
            while entry.cache.job or entry.cache.pods:
                entry.wake.clear()
                try:
                    with _PASS_SECONDS.time():
                        until = await make_pass(backend)
                    at_most, errors = backend.seconds_to_next_look, 0
                    _PASSES.labels("ok").inc()
                except Exception as error:
                    _note_failure(key, error)
                    backend.distrust_cache()
                    errors += 1
                    longest = _LONGEST_RETRY_SECONDS * self._cluster.stretch()
                    until, at_most = None, min(longest, 0.05 * 2 ** min(errors, 10))
                await rest(entry.wake, until, at_most if entry.cache.job or entry.cache.pods else 0)
            del self._entries[key]
        finally:
            agents.follow({})


def _parent_of(job: Manifest) -> str | None:
    return job["spec"].get("model", {}).get("fromJob")


async def make_pass(backend: ClusterBackend) -> datetime | None:
    """Returns when the job has to be looked at again."""
    body = await backend.read()
    if not body or body["metadata"].get("deletionTimestamp"):
        backend.let_go()
        await backend.dequeue_leftovers(None)
        return None
    await backend.dequeue_leftovers(body["metadata"]["uid"])
    try:
        job = FineTuneJob.model_validate(body)
    except ValidationError as error:
        backend.let_go()
        await _refuse(body, describe(error, FineTuneJob), backend)
        return None
    return (await reconcile(job, backend)).wake_at


async def _refuse(body: Manifest, problem: str, backend: ClusterBackend) -> None:
    """For a job that got past a schema which is not this release's. Its workers, if any, are left as they are."""
    metadata = Metadata.model_validate(body["metadata"])
    before = Status.model_validate(body.get("status", {}))
    status = before.model_copy(deep=True)
    status.observed_generation = metadata.generation
    phases.set_phase(status, ("Failed", bounds.INVALID_SPEC, problem), datetime.now(UTC))
    if status != before and before.phase != "Succeeded":
        await backend.write_status(metadata, status)


def _note_failure(key: Key, error: Exception) -> None:
    job = {"namespace": key[0], "job": key[1]}
    is_expected = isinstance(error, Refused | Outdated) or (isinstance(error, ApiError) and error.status == 409)
    _PASSES.labels("retry" if is_expected else "error").inc()
    if is_expected:
        log.debug("The pass will be made again: %r", error, extra=job)
    elif isinstance(error, ApiError | aiohttp.ClientError | TimeoutError):
        log.warning("A call to the API server failed, and will be made again: %r", error, extra=job)
    else:
        log.error("The pass failed, and will be made again.", exc_info=error, extra=job)
