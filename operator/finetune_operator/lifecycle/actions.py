"""What has to be done to make the workers match the status."""

from datetime import datetime
from typing import Any

from finetune_api.job import FineTuneJob
from finetune_api.messages import Assignment
from finetune_api.status import Group, Status
from finetune_operator.lifecycle import budget, phases, suspects
from finetune_operator.lifecycle.decision import Action, Assign, Create, Delete
from finetune_operator.lifecycle.seen import Seen, Worker


def actions_for(job: FineTuneJob, status: Status, seen: Seen, now: datetime) -> list[Action]:
    state = status.lifecycle
    backs_off = budget.backs_off(status, now)
    # A worker that has exited costs nothing, and its log says why.
    keeps_logs = backs_off or phases.is_over(status)
    actions: list[Action] = []
    for worker in seen.workers.values():
        if worker.gone_at:
            continue
        if state.group and worker.name in state.group.members:
            actions += _instruct(job, status, state.group, worker)
        elif phases.is_over(status) and worker.state == "running":
            actions += [Assign(worker.name, _assignment(job, "exit"))] if worker.told[0] != "exit" else []
        elif worker.name not in state.roster and not (worker.state == "exited" and keeps_logs):
            actions.append(Delete(worker.name))
    # A pod made while an edit or a suspension drains the attempt might only have to be deleted again.
    outdated = job.spec.suspend or (state.group and state.group.how != job.spec.how_digest)
    pauses = backs_off or (state.refill_at is not None and now < state.refill_at)
    if not pauses and not outdated and (missing := [name for name in state.roster if name not in seen.workers]):
        wait = _assignment(job, "wait", spec=_workers_spec(job))
        actions += [Create(name, wait, suspects.avoided(status, now)) for name in missing]
    return actions


def _instruct(job: FineTuneJob, status: Status, group: Group, worker: Worker) -> list[Action]:
    if worker.state != "running" or worker.told == (group.order, status.attempt):
        return []
    assignment = _assignment(
        job,
        group.order,
        spec=_workers_spec(job),
        attempt=status.attempt,
        node_rank=group.members.index(worker.name),
        nodes=len(group.members),
        leader=group.leader,
        run_id=status.run_id,
        has_checkpoint=status.checkpoint is not None,
    )
    return [Assign(worker.name, assignment)]


def _assignment(job: FineTuneJob, order: Any, **fields: Any) -> Assignment:
    metadata = job.metadata
    return Assignment(order=order, job_name=metadata.name, job_uid=metadata.uid, namespace=metadata.namespace, **fields)


def _workers_spec(job: FineTuneJob) -> dict[str, Any]:
    # Without defaults, so that a worker of an older release is not shown fields that were added since.
    spec = job.spec.model_dump(mode="json", exclude_defaults=True)
    spec["workers"] = {"nodes": job.spec.workers.nodes, "processesPerNode": job.spec.workers.processes}
    return spec
