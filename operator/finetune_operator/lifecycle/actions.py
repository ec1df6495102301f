"""Derives the actions that make a job's workers match its status."""

from datetime import datetime
from typing import Any

from finetune_api.job import FineTuneJob
from finetune_api.messages import Assignment
from finetune_api.status import Group, Status
from finetune_operator.lifecycle import (
    deadlines,
    failure_policy,
    node_exclusion,
    phases,
    pod_groups,
    replicas,
    roles,
    rollout_readiness,
)
from finetune_operator.lifecycle.assigned_spec import assigned_spec
from finetune_operator.lifecycle.decision import (
    Action,
    AssignWorker,
    CreateWorker,
    DeleteJob,
    DeleteWorker,
    DeleteWorkload,
)
from finetune_operator.lifecycle.observed import ObservedState, Worker


def actions_for(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Action]:
    if (expiry := deadlines.expires_at(job, status)) and now >= expiry and not observed.has_waiting_dependents:
        return [DeleteJob()]
    group = status.lifecycle.group
    return [
        *map(DeleteWorkload, pod_groups.obsolete_groups(job, status, observed)),
        *(_assign_members(job, status, group, observed) if group else ()),
        *_remove_unwanted_workers(job, status, observed, now),
        *_create_missing_workers(job, status, observed, now),
    ]


def _assign_members(job: FineTuneJob, status: Status, group: Group, observed: ObservedState) -> list[Action]:
    """Gives the attempt's current order to each running member that does not have it yet.

    The leader gets the same order again whenever the ready rollout pods change, which its ranks read as they go.
    """
    servers = {0: rollout_readiness.servers(status, observed)}
    workers = [
        (node_rank, observed.workers[name]) for node_rank, name in enumerate(group.members) if name in observed.workers
    ]
    unassigned = [
        (node_rank, worker)
        for node_rank, worker in workers
        if worker.state == "running"
        and not worker.deletion_timestamp
        and (worker.assigned, worker.assigned_servers) != ((group.order, status.attempt), servers.get(node_rank))
    ]
    if not unassigned:
        return []
    common = _assignment(
        job,
        status,
        group.order,
        attempt=status.attempt,
        nodes=len(group.members),
        leader=group.leader,
        run_id=status.run_id,
        has_checkpoint=status.checkpoint is not None,
        step_downs=group.step_downs,
        revivals=status.lifecycle.revivals or None,
    )
    # The count comes from the status, so that members agree even if another release of the operator assigns some.
    processes_per_node = (status.world_size or 0) // len(group.members)

    def assignment_for(node_rank: int, worker: Worker) -> Assignment:
        spec = assigned_spec(job, processes_per_node, worker.gpus) if group.order == "run" else {}
        return common.model_copy(
            update={"node_rank": node_rank, "spec": spec, "rollout_servers": servers.get(node_rank)}
        )

    return [AssignWorker(worker.name, assignment_for(node_rank, worker)) for node_rank, worker in unassigned]


def _remove_unwanted_workers(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Action]:
    """Deletes the workers that the status no longer lists. A finished job's running workers are ordered to exit."""
    desired, is_finished = roles.wanted_names(status), phases.is_finished(status)
    # A worker that has exited holds no resources, and its log says why it exited.
    keeps_logs = is_finished or failure_policy.is_backing_off(status, now)
    actions: list[Action] = []
    for worker in observed.workers.values():
        if worker.deletion_timestamp or worker.name in desired:
            continue
        if is_finished and worker.state == "running":
            if worker.assigned[0] != "exit":
                actions.append(AssignWorker(worker.name, _assignment(job, status, "exit")))
        elif not (worker.state == "exited" and keeps_logs and not worker.has_sidecar):
            actions.append(DeleteWorker(worker.name))
    return actions


def _create_missing_workers(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Action]:
    lifecycle, slots = status.lifecycle, roles.rollout_slots(status)
    is_delayed = lifecycle.refill_at is not None and now < lifecycle.refill_at
    workers = [] if is_delayed else lifecycle.roster
    rollout_pods = {slot.name: index for index, slot in enumerate(slots) if not slot.has_ended}
    # In this order, a quota that is too small for all the pods goes to those that the job cannot train without.
    in_order = (*list(rollout_pods)[:1], *workers, *list(rollout_pods)[1:])
    missing = [name for name in in_order if name not in observed.workers]
    # A pod that is created while an edit or a suspension drains the attempt might only have to be deleted again.
    if not missing or job.spec.suspend or replicas.attempt_is_outdated(job, status):
        return []
    if failure_policy.is_backing_off(status, now) or not pod_groups.accepts_replacements(status, observed):
        return []
    wait = _assignment(job, status, "wait", spec=assigned_spec(job))
    # Kueue would not accept a pod with a different affinity as one of the group, so a queued job excludes no node.
    excluded = () if job.queue else node_exclusion.excluded_nodes(status, now)

    def assignment_for(name: str) -> Assignment:
        place = {"node_rank": rollout_pods[name], "nodes": len(slots)} if name in rollout_pods else {}
        return wait.model_copy(update=place)

    return [CreateWorker(name, assignment_for(name), excluded) for name in missing]


def _assignment(job: FineTuneJob, status: Status, order: Any, **fields: Any) -> Assignment:
    metadata, parent, continued = job.metadata, status.lifecycle.parent, status.lifecycle.continued
    return Assignment(
        order=order,
        job_name=metadata.name,
        job_uid=metadata.uid,
        namespace=metadata.namespace,
        parent_folder=parent.folder if parent else None,
        continued_folder=continued.folder if continued else None,
        **fields,
    )
