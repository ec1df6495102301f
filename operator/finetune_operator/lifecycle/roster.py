"""Which workers should exist. A worker outlives attempts, and only one that is lost or outdated is replaced."""

from collections.abc import Iterable

from finetune_api.job import FineTuneJob
from finetune_api.spec import Spec
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle.members import departure
from finetune_operator.lifecycle.seen import Seen, Worker


def shape(spec: Spec) -> str:
    """Covers what cannot change in a pod that exists."""
    pod = spec.workers.digest({"image", "resources", "env", "env_from", "pod_template"})
    return f"{pod}-{spec.digest({'storage'})}-{spec.failure_policy.grace_period_seconds}"


def maintain(job: FineTuneJob, status: Status, seen: Seen) -> None:
    state = status.lifecycle
    members = state.group.members if state.group else []
    if not state.group:
        kept = state.roster[: job.spec.workers.nodes] if state.shape == shape(job.spec) else []
        state.roster, state.shape = kept + [""] * (job.spec.workers.nodes - len(kept)), shape(job.spec)

    def is_vacant(name: str) -> bool:
        worker = seen.workers.get(name)
        if not worker:
            # Otherwise it has yet to be created.
            return not name or name in members or name in seen.reports
        if worker.gone_at:
            return True
        # One that has crashed keeps its slot until the crash has been counted.
        return name not in members and (worker.is_lost or (worker.state == "exited" and not _is_ending(status)))

    vacate(job, status, filter(is_vacant, state.roster))


def vacate(job: FineTuneJob, status: Status, names: Iterable[str]) -> None:
    """Gives these workers' slots to new ones."""
    state = status.lifecycle
    if leaving := set(names) & set(state.roster):
        state.incarnation += 1
        prefix = f"{job.metadata.name}-{job.metadata.uid[:6]}"
        state.roster = [
            f"{prefix}-{slot}-{state.incarnation}" if name in leaving else name
            for slot, name in enumerate(state.roster)
        ]


def exits_while_idle(status: Status, seen: Seen) -> list[tuple[Worker, Cause]]:
    """Of workers outside any attempt. Without a pause for these, a broken image would be replaced for ever."""
    state = status.lifecycle
    idle = [name for name in state.roster if not (state.group and name in state.group.members)]
    exited = [worker for name in idle if (worker := seen.workers.get(name)) and worker.state == "exited"]
    causes = [(worker, departure(worker.name, seen)) for worker in exited if not _is_ending(status)]
    return [(worker, cause) for worker, cause in causes if cause and cause.kind != "Preemption"]


def _is_ending(status: Status) -> bool:
    return status.lifecycle.group is not None and status.lifecycle.group.order != "run"
