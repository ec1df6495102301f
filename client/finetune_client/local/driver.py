"""Drives one job on this machine with the operator's own reconcile, until it finishes or a signal stops it."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from finetune_api.how import Resources, Workers
from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_client.local.settings_file import write_settings
from finetune_client.run_folder import RunFolder
from finetune_client.storage import run_location
from finetune_client.transfer.files import FilesError, files_at
from finetune_operator.backends.agents import AgentClient, AgentPoller
from finetune_operator.backends.local import LocalBackend, LocalPaths
from finetune_operator.lifecycle.assigned_spec import without_pod_fields
from finetune_operator.lifecycle.decision import Event
from finetune_operator.reconcile import reconcile, wait_for_requeue

_PROGRESS_SECONDS = 0.2
# `timeout` and some shells send a signal twice, so a repeat within this time is not a user's second Ctrl-C.
_DEBOUNCE_SECONDS = 0.5


class Observer(Protocol):
    def output(self, text: str) -> None: ...

    def event(self, event: Event) -> None: ...

    def status(self, status: Status) -> None: ...


@dataclass(frozen=True)
class LocalRunResult:
    """The final status of a local run, and the number of the signal that stopped it, if one did."""

    status: Status
    stopped_by: int | None

    @property
    def exit_code(self) -> int:
        if self.status.phase == "Succeeded":
            return 0
        return 128 + self.stopped_by if self.stopped_by and self.status.phase != "Failed" else 1


def _without_pod_fields(job: FineTuneJob) -> FineTuneJob:
    workers = job.spec.workers
    kept = {name: getattr(workers, name) for name in ("nodes", "min_nodes", "settle_seconds")}
    # GPU requests give no ranks in a local run. They are kept so that workers can warn if they train on the CPU.
    resources = Resources(limits=dict(workers.gpus))
    local = Workers().model_copy(
        update=kept | {"processes_per_node": workers.processes_per_node or 1, "resources": resources}
    )
    fields = {"workers": local, "rollouts": without_pod_fields(job.spec.rollouts), "ttl_seconds_after_finished": None}
    return job.model_copy(update={"spec": job.spec.model_copy(update=fields)})


def _suspended(job: FineTuneJob) -> FineTuneJob:
    return job.model_copy(update={"spec": job.spec.model_copy(update={"suspend": True})})


def _keep_settings(job: FineTuneJob, storage: Path) -> None:
    location = run_location(job.spec.to_dict(), str(storage), job.metadata.namespace, job.metadata.name)
    # The run does not need the file, and its workers report any trouble with the storage.
    with suppress(FilesError, FileNotFoundError):
        write_settings(RunFolder(files_at(location)), job.spec)


async def run_locally(
    job: FineTuneJob, storage: Path, inputs: Path, observer: Observer, latest: Callable[[], FineTuneJob] | None = None
) -> LocalRunResult:
    """`latest` returns the job with any edits that have been made since."""
    loop, wake = asyncio.get_running_loop(), asyncio.Event()
    signals: list[tuple[int, float]] = []

    def on_signal(number: int) -> None:
        signals.append((number, loop.time()))
        wake.set()

    def is_forced_to_quit() -> bool:
        return (
            len(signals) > 1 and signals[-1][0] == signal.SIGINT and signals[-1][1] - signals[0][1] > _DEBOUNCE_SECONDS
        )

    for number in (signal.SIGINT, signal.SIGTERM):
        loop.add_signal_handler(number, on_signal, number)
    async with aclosing(AgentClient(_PROGRESS_SECONDS)) as client:
        with TemporaryDirectory(prefix="finetune-") as scratch:
            agents = AgentPoller(client, wake.set)
            paths = LocalPaths(storage, inputs, Path(scratch))
            backend = LocalBackend(_without_pod_fields(job), paths, agents, wake.set, observer.event, observer.output)
            kept_generation = None
            try:
                while not is_forced_to_quit():
                    job = latest() if latest else job
                    backend.job = _without_pod_fields(job).model_copy(update={"status": backend.job.status})
                    decision = await reconcile(_suspended(backend.job) if signals else backend.job, backend)
                    # Only a finished step shows that the folder is this job's.
                    if decision.status.run_id and kept_generation != job.metadata.generation:
                        kept_generation = job.metadata.generation
                        await asyncio.to_thread(_keep_settings, job, storage)
                    observer.status(decision.status)
                    if decision.status.phase in ("Succeeded", "Failed", "Suspended"):
                        break
                    await wait_for_requeue(wake, decision.requeue_at, max_seconds=1)
            finally:
                await backend.close()
    return LocalRunResult(backend.job.status, signals[0][0] if signals else None)
