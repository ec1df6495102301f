"""Keeps one task per job, which makes a pass whenever it is woken. One job's trouble never holds up another."""

import asyncio
import logging
from datetime import UTC, datetime

import aiohttp
from pydantic import ValidationError

from finetune_api.job import FineTuneJob, Metadata
from finetune_api.problems import describe
from finetune_api.status import Status
from finetune_operator.backends.agents import Agents
from finetune_operator.backends.cluster import ClusterBackend, PodRefused
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.lifecycle import phases
from finetune_operator.manifests import Manifest
from finetune_operator.reconcile import reconcile, rest

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10
# A watch gives no event for what is deleted while it reconnects.
_RESYNC_SECONDS = 30
_RESYNC_SECONDS_WHEN_OVER = 3600
_LONGEST_RETRY_SECONDS = 10


class Controller:
    def __init__(self, kube: Kube, session: aiohttp.ClientSession, default_image: str) -> None:
        self._kube, self._session, self._default_image = kube, session, default_image
        self._jobs: dict[tuple[str, str], tuple[asyncio.Event, asyncio.Task[None]]] = {}

    def wake(self, namespace: str, name: str) -> None:
        if (namespace, name) in self._jobs:
            self._jobs[namespace, name][0].set()
        else:
            wake = asyncio.Event()
            self._jobs[namespace, name] = wake, asyncio.create_task(self._drive(namespace, name, wake))

    async def stop(self) -> None:
        tasks = [task for _, task in self._jobs.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _drive(self, namespace: str, name: str, wake: asyncio.Event) -> None:
        agents = Agents(self._session, wake.set, _PROGRESS_SECONDS)
        backend = ClusterBackend(self._kube, agents, namespace, name, self._default_image)
        errors = 0
        try:
            while True:
                try:
                    body = await backend.read()
                    if body and not body["metadata"].get("deletionTimestamp"):
                        until, at_most = await _pass(body, backend)
                    elif wake.is_set():
                        # It may have been created again since it was read.
                        until, at_most = None, 0
                    else:
                        return
                    errors = 0
                except Exception as error:
                    _log_failure(f"{namespace}/{name}", error)
                    errors += 1
                    until, at_most = None, min(_LONGEST_RETRY_SECONDS, 0.05 * 2 ** min(errors, 10))
                await rest(wake, until, at_most)
        finally:
            agents.follow({})
            del self._jobs[namespace, name]


async def _pass(body: Manifest, backend: ClusterBackend) -> tuple[datetime | None, float]:
    try:
        job = FineTuneJob.model_validate(body)
    except ValidationError as error:
        await _refuse(body, describe(error, FineTuneJob), backend)
        return None, _RESYNC_SECONDS_WHEN_OVER
    decision = await reconcile(job, backend)
    return decision.wake_at, _RESYNC_SECONDS_WHEN_OVER if phases.is_over(decision.status) else _RESYNC_SECONDS


async def _refuse(body: Manifest, problem: str, backend: ClusterBackend) -> None:
    """For a job that got past a schema which is not this release's. Its workers, if any, are left as they are."""
    metadata, before = Metadata.model_validate(body["metadata"]), Status.model_validate(body.get("status", {}))
    status = before.model_copy(deep=True)
    status.observed_generation = metadata.generation
    phases.set_phase(status, ("Failed", "InvalidSpec", problem), datetime.now(UTC))
    if status != before and before.phase != "Succeeded":
        await backend.write_status(metadata, status)


def _log_failure(job: str, error: Exception) -> None:
    if isinstance(error, PodRefused) or (isinstance(error, ApiError) and error.status == 409):
        log.debug("%s: %s", job, error)
    elif isinstance(error, ApiError | aiohttp.ClientError | TimeoutError):
        log.warning("%s: a call to the API server failed, and will be made again: %r", job, error)
    else:
        log.error("%s: the pass failed, and will be made again.", job, exc_info=error)
