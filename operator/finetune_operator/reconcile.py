"""The pass that drives a job, over whichever backend holds its workers."""

import asyncio
from contextlib import suppress
from datetime import UTC, datetime
from typing import Protocol

from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_operator.lifecycle.decide import decide
from finetune_operator.lifecycle.decision import Action, Decision, Event
from finetune_operator.lifecycle.seen import Seen


class Backend(Protocol):
    """Holds one job's workers."""

    async def observe(self, job: FineTuneJob) -> Seen: ...

    async def record(self, job: FineTuneJob, status: Status) -> FineTuneJob:
        """Returns the job as stored. Raises if the job has changed since it was read."""

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None: ...

    async def announce(self, job: FineTuneJob, events: list[Event]) -> None: ...


async def reconcile(job: FineTuneJob, backend: Backend) -> Decision:
    seen = await backend.observe(job)
    decision = decide(job, seen, datetime.now(UTC))
    # First, so that a restart never uses an attempt's number or a pod's name twice. Even with nothing new to
    # record, it proves that the actions do not follow from an outdated job.
    if decision.status != job.status or decision.actions:
        job = await backend.record(job, decision.status)
    try:
        await backend.apply(job, decision.actions)
    finally:
        await backend.announce(job, decision.events)
    return decision


async def rest(wake: asyncio.Event, until: datetime | None, at_most: float) -> None:
    """Waits for a reason to make another pass."""
    seconds = min(at_most, (until - datetime.now(UTC)).total_seconds()) if until else at_most
    with suppress(TimeoutError):
        await asyncio.wait_for(wake.wait(), max(0, seconds))
    wake.clear()
