"""Which workers should exist. A worker outlives attempts, and only one that is lost or outdated is replaced."""

from collections.abc import Iterable

from finetune_api.job import FineTuneJob
from finetune_api.spec import Spec
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle.ending import departure
from finetune_operator.lifecycle.seen import Seen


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
        # One that has crashed keeps its slot until the crash has been counted.
        return worker.gone_at is not None or (worker.state == "exited" and not members)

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


def exit_while_idle(status: Status, seen: Seen) -> Cause | None:
    """Charged like the end of an attempt, or a broken image would be replaced for ever, and without a pause."""
    exited = [name for name in status.lifecycle.roster if name in seen.workers and seen.workers[name].state == "exited"]
    causes = (departure(name, seen) for name in exited)
    return next((cause for cause in causes if cause and cause.kind != "Preemption"), None)


def is_ready(name: str, seen: Seen) -> bool:
    worker, report = seen.workers.get(name), seen.reports.get(name)
    if not worker or not report:
        return False
    return worker.state == "running" and report.prepared and not worker.obstacle and not departure(name, seen)
