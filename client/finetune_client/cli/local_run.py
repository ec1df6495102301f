"""Drives one job on this machine with the operator's own reconcile, until it finishes or a signal stops it."""

import asyncio
import signal
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune_api.how import Resources, Workers
from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_client.cli.display import Display
from finetune_operator.backends.agents import AgentClient, AgentPoller
from finetune_operator.backends.local import LocalBackend, LocalPaths
from finetune_operator.reconcile import reconcile, wait_for_requeue

_PROGRESS_SECONDS = 0.2
# `timeout` and some shells send a signal twice, so a repeat within this time is not a user's second Ctrl-C.
_DEBOUNCE_SECONDS = 0.5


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
    return job.model_copy(
        update={"spec": job.spec.model_copy(update={"workers": local, "ttl_seconds_after_finished": None})}
    )


def _suspended(job: FineTuneJob) -> FineTuneJob:
    return job.model_copy(update={"spec": job.spec.model_copy(update={"suspend": True})})


async def run_locally(job: FineTuneJob, storage: Path, inputs: Path, display: Display) -> LocalRunResult:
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
            backend = LocalBackend(_without_pod_fields(job), paths, agents, wake.set, display.event, display.output)
            try:
                while not is_forced_to_quit():
                    decision = await reconcile(_suspended(backend.job) if signals else backend.job, backend)
                    display.status(decision.status)
                    if decision.status.phase in ("Succeeded", "Failed", "Suspended"):
                        break
                    await wait_for_requeue(wake, decision.requeue_at, max_seconds=1)
            finally:
                await backend.close()
    return LocalRunResult(backend.job.status, signals[0][0] if signals else None)
