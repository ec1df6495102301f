"""Follows Kueue's rules for a pod group: a fixed size and pod spec, no excess pod, and no Workload left behind."""

from datetime import datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle.observed import ObservedState, Worker
from finetune_operator.lifecycle.roles import lacks_rollout_pod, replica_names

# After a pod's grace period, its kubelet gets this long to mark it as failed.
_KUBELET_DELAY = timedelta(seconds=10)


def size(job: FineTuneJob) -> int:
    """Returns the number of pods in a job's group. Kueue tells the two roles apart by the pods' own specs."""
    return job.spec.workers.nodes + job.spec.rollout_replicas


def _outgoing_workers(status: Status, observed: ObservedState) -> list[Worker]:
    """Returns the workers that are being replaced, but that Kueue still counts in the job's current pod group."""
    lifecycle, replicas = status.lifecycle, set(replica_names(status))
    in_group = (
        worker
        for worker in observed.workers.values()
        if lifecycle.pod_group and worker.pod_group == lifecycle.pod_group
    )
    return [worker for worker in in_group if worker.counts_in_pod_group and worker.name not in replicas]


def accepts_replacements(status: Status, observed: ObservedState) -> bool:
    """Whether a pod may be created. Kueue deletes a replacement that is created before the old pod has failed."""
    return not _outgoing_workers(status, observed)


def recreate_at(status: Status, observed: ObservedState) -> datetime | None:
    """Returns when to stop waiting for an outgoing pod to fail, and to queue all workers again as a new pod group.

    A pod on a lost node never fails, and Kueue does not let one that has succeeded be replaced.
    """
    outgoing = _outgoing_workers(status, observed)
    return min((each.deletion_timestamp + _KUBELET_DELAY for each in outgoing if each.deletion_timestamp), default=None)


def stop_request(status: Status, observed: ObservedState, now: datetime) -> Cause | None:
    """Ends an attempt that has no rollout pod left and can get none, since only a new group would bring one."""
    if (time := recreate_at(status, observed)) and now >= time and lacks_rollout_pod(status, observed):
        message = "Kueue lets no rollout pod be replaced within the group: saving, to queue again."
        return Cause(kind="Requested", reason="Regrouping", message=message)
    return None


def obsolete_groups(job: FineTuneJob, status: Status, observed: ObservedState) -> list[str]:
    """Returns the pod groups whose quota Kueue would keep reserved for pods that will never be created."""
    workers = [each for each in observed.workers.values() if each.has_kueue_finalizer or not each.deletion_timestamp]
    groups = {worker.pod_group for worker in workers if worker.pod_group}
    if status.phase == "Succeeded":
        # Kueue itself finishes a group whose pods all succeed, and leaves the pods for their logs.
        healthy = [worker for worker in workers if worker.state != "pending" and worker.counts_in_pod_group]
        is_complete = len(healthy) == len(workers) == size(job)
        if is_complete and not any(worker.deletion_timestamp for worker in workers):
            return []
    return sorted(groups - {status.lifecycle.pod_group})
