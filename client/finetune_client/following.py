"""Follows a job's versions for as long as it exists, through any loss of the connection."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, suppress

from finetune_client.backend import Backend, StoredJob
from finetune_client.display import JobView
from finetune_client.errors import ConnectionLost, JobNotFound
from finetune_operator.lifecycle.decision import Event

_POLL_SECONDS, _RETRY_SECONDS, _UNNOTICED_SECONDS = 0.2, 1, 20


def latest(backend: Backend, job: StoredJob) -> StoredJob:
    """Reads the job again. Another job that has since taken its name is not this one.

    Only `finetune run` makes a new job each time that it goes on with the same run.
    """
    found = backend.get(job.name, job.namespace)
    if found.uid != job.uid and not found.began_in_foreground:
        raise JobNotFound(f"The job {job.name} has been deleted and created again: ask for it by its name again.")
    return found


def versions(backend: Backend, job: StoredJob) -> Iterator[StoredJob]:
    """Yields each version, and the last one again every few seconds, so that the caller can give up."""
    is_lost = False
    while True:
        try:
            yield (job := latest(backend, job))
            if is_lost:
                backend.display.line("Connected again.")
            is_lost = False
            if job.is_foreground:
                # The backend would start one that was killed again, in the background. That is left to its user.
                time.sleep(_POLL_SECONDS)
                continue
            for job in backend.versions_after(job):  # noqa: B020
                yield job
        except ConnectionLost:
            if not is_lost:
                backend.display.line("The connection is lost, and the job goes on. Trying again.", "yellow")
            is_lost = True
            time.sleep(_RETRY_SECONDS)
            yield job


def shown_versions(backend: Backend, job: StoredJob) -> Generator[StoredJob, None, None]:
    """Does the same, and shows each version with the events that came before it."""
    seen: set[str] = set()
    warn_at: float | None = time.monotonic() + _UNNOTICED_SECONDS
    with closing(JobView(backend.display, job.spec.get("method", "sft"))) as view:
        for version in versions(backend, job):
            status, events = version.status, {}
            with suppress(ConnectionLost):
                events = backend.events(version)
            for key, event in events.items():
                # The last event may come after the last version, so the caller tells of the end in any case.
                if key not in seen and event.reason != "Finished" and not _tells_of_the_end(event, version):
                    view.event(event)
                seen.add(key)
            if version.is_current:
                view.status(status)
            elif warn_at and time.monotonic() > warn_at and status.observed_generation < 0:
                view.event(Event("Waiting", "No operator has taken up the job yet. Check that one is running.", True))
                warn_at = None
            yield version


def _tells_of_the_end(event: Event, job: StoredJob) -> bool:
    return job.is_finished and (event.reason, event.message) == (job.status.reason, job.status.message)
