"""Gang scheduling by timeout: a job that holds too few nodes or too little quota releases it and tries again.

Without the timeout, two such jobs could deadlock, each holding what the other needs. A job's gang is enough workers
to train, and one rollout pod if it has any.
"""

import zlib
from datetime import datetime

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle import replicas, sizing
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.observed import QUOTA_EXCEEDED, ObservedState
from finetune_operator.lifecycle.roles import is_rollout_pod, lacks_rollout_pod, replica_names, rollout_slots

# The backoff before the next try lies between these fractions of the gang timeout.
_MIN_BACKOFF, _MAX_BACKOFF = 0.05, 0.25


def timeout_at(status: Status, observed: ObservedState) -> datetime | None:
    since = status.lifecycle.short_since
    return since + observed.gang_timeout if since else None


def has_enough_nodes(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    return sizing.has_enough_nodes(job, status, observed) and not lacks_rollout_pod(status, observed)


def fewest_pods(job: FineTuneJob) -> tuple[int, int]:
    """Returns the fewest workers and the fewest rollout pods with which the job can start."""
    workers, rollout_pods = job.spec.workers, job.spec.rollout_replicas
    return workers.min_nodes or workers.nodes, rollout_pods if job.queue else min(1, rollout_pods)


def stop_request(status: Status, observed: ObservedState, now: datetime) -> Cause | None:
    """Ends an attempt that has held its workers' nodes for the gang timeout, with no room for a rollout pod."""
    if (time := timeout_at(status, observed)) and now >= time and lacks_rollout_pod(status, observed):
        message = "There is no room for a rollout pod: saving, before the workers are released."
        return Cause(kind="Requested", reason="Releasing", message=message)
    return None


def release_if_timed_out(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    """Replaces all of the job's pods, after a backoff, once they have been too few for the gang timeout."""
    lifecycle = status.lifecycle
    is_idle = not lifecycle.group or lacks_rollout_pod(status, observed)
    lacks_nodes = is_idle and _holds_too_few_nodes(job, status, observed)
    lacks_quota = is_idle and _has_too_few_pods(job, status, observed)
    shortage = (lacks_nodes and _node_shortage(status, observed)) or (lacks_quota and _quota_shortage(status, observed))
    # The clock outlasts a moment without a cause, such as the one after the operator starts.
    is_short = lacks_nodes or lacks_quota
    lifecycle.short_since = (lifecycle.short_since or (now if shortage else None)) if is_short else None
    if lifecycle.group or not shortage or not (time := timeout_at(status, observed)) or now < time:
        return []
    replicas.replace(job, status, replica_names(status))
    for slot in rollout_slots(status):
        slot.setback = None
    # The jitter differs between jobs and between tries, so that two jobs that time out together do not retry together.
    jitter = zlib.crc32(f"{job.metadata.uid} {lifecycle.incarnation}".encode()) / 2**32
    lifecycle.retry_at = now + observed.gang_timeout * (_MIN_BACKOFF + jitter * (_MAX_BACKOFF - _MIN_BACKOFF))
    lifecycle.short_since, lifecycle.setback = None, shortage
    return [Event(shortage.reason, shortage.message, warning=True)]


def _holds_too_few_nodes(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    # A queued job is left to Kueue, which has its own rule for a partly scheduled group.
    return bool(_scheduled(status, observed)) and not job.queue and not has_enough_nodes(job, status, observed)


def _has_too_few_pods(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    """A pod takes its part of a ResourceQuota from its creation, even while Kueue waits for the rest of its group."""
    created, per_node = _created(status, observed), sizing.processes_per_node(job, status, observed)
    rollout_pods = sum(map(is_rollout_pod, created))
    has_workers = sizing.usable_nodes(job.spec, len(created) - rollout_pods, per_node)
    return bool(created) and (not has_workers or rollout_pods < fewest_pods(job)[1])


def _node_shortage(status: Status, observed: ObservedState) -> Cause | None:
    scheduled = _scheduled(status, observed)
    blockers = (observed.blocker_of(name) for name in replica_names(status) if name not in scheduled)
    if not (blocker := next(filter(None, blockers), None)):
        return None
    return _release_cause("TooFewNodes", len(scheduled), "had a node", blocker, status, observed)


def _quota_shortage(status: Status, observed: ObservedState) -> Cause | None:
    if not observed.blocker or observed.blocker.reason != QUOTA_EXCEEDED:
        return None
    created = len(_created(status, observed))
    return _release_cause(QUOTA_EXCEEDED, created, "fitted the quota", observed.blocker, status, observed)


def _release_cause(reason: str, count: int, had: str, blocker: Cause, status: Status, observed: ObservedState) -> Cause:
    message = (
        f"For {observed.gang_timeout.total_seconds():.0f} s only {count} of the {len(replica_names(status))} pods "
        f"{had}, so all were released. The job will try again. {blocker.message}"
    )
    return Cause(kind="Waiting", reason=reason, message=message)


def _created(status: Status, observed: ObservedState) -> set[str]:
    return {name for name in replica_names(status) if name in observed.workers}


def _scheduled(status: Status, observed: ObservedState) -> set[str]:
    return {name for name in _created(status, observed) if observed.workers[name].node}
