"""Keeps a job's pods off a node that keeps failing it, lacks working GPUs, or has stopped answering.

The status stores a record for each such node in `lifecycle.suspects`. New pods get a node affinity that excludes them.
"""

from datetime import datetime, timedelta

from finetune_api.status import Cause, Status, Suspect
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.observed import DISK_PRESSURE, NODE_PRESSURE, ObservedState, Worker
from finetune_operator.lifecycle.out_of_memory import OUT_OF_MEMORY
from finetune_operator.lifecycle.roles import replica_names

# With the default maxFailures, this threshold leaves one try on another node.
FAILURES_BEFORE_EXCLUSION = 3
_RECORD_TTL = timedelta(hours=1)
# Within this time the cluster taints an unresponsive node itself.
_UNRESPONSIVE_TTL = timedelta(minutes=2)
# A doubtful node is better than none, so the exclusions of a pod that is unschedulable for this long are lifted.
UNSCHEDULABLE_TIMEOUT = timedelta(seconds=90)
_MAX_RECORDS = 16
# Failures for these reasons would happen on any node.
_NODE_INDEPENDENT_REASONS = (OUT_OF_MEMORY, "Evicted", DISK_PRESSURE, NODE_PRESSURE)


def excluded_nodes(status: Status, now: datetime) -> tuple[str, ...]:
    return tuple(record.node for record in status.lifecycle.suspects if record.avoided and now < record.until)


def record_failure(status: Status, worker: Worker | None, cause: Cause, now: datetime) -> list[Event]:
    """Counts a failure against the worker's node. It returns an event only if the node is now excluded."""
    if not worker or not worker.node or cause.reason in _NODE_INDEPENDENT_REASONS:
        return []
    record = _upsert_record(status, worker.node, now + _RECORD_TTL, now)
    record.failures += 1
    if record.failures < FAILURES_BEFORE_EXCLUSION:
        return []
    record.avoided = True
    message = f"The job has failed {record.failures} times on {worker.node}, so its pods now keep off that node."
    return [Event("AvoidingNode", message, warning=True)]


def record_missing_gpus(status: Status, workers: list[Worker], now: datetime) -> list[Event]:
    """Excludes the nodes of workers that could not use their GPUs at once, since a retry there would fail alike.

    Even a build of torch that is wrong for the GPU may be one node's fault alone, as with a stale copy of an image.
    """
    nodes = sorted({worker.node for worker in workers if worker.node})
    for node in nodes:
        record = _upsert_record(status, node, now + _RECORD_TTL, now)
        record.avoided = record.lacks_gpus = True
    names = ", ".join(nodes[:_MAX_RECORDS])
    message = f"The job could not use its GPUs on {names}, so its pods now keep away from there."
    return [Event("AvoidingNode", message, warning=True)] if nodes else []


def record_unresponsive(status: Status, worker: Worker, now: datetime) -> None:
    """Excludes the node of a worker that stopped answering before the cluster noticed anything."""
    if worker.node:
        _upsert_record(status, worker.node, now + _UNRESPONSIVE_TTL, now).avoided = True


def lift_at(worker: Worker) -> datetime | None:
    """Returns when the exclusions of an unschedulable worker are to be lifted."""
    is_stuck = worker.excluded_nodes and worker.blocker and worker.blocker.reason == "Unschedulable"
    if is_stuck and worker.created_at and not worker.deletion_timestamp:
        return worker.created_at + UNSCHEDULABLE_TIMEOUT
    return None


def lift_for_unschedulable(status: Status, observed: ObservedState, has_enough_nodes: bool, now: datetime) -> list[str]:
    """Lifts the exclusions that have kept a pod unschedulable for too long, and returns the pods to be replaced."""
    workers = [observed.workers[name] for name in replica_names(status) if name in observed.workers]
    stuck = [worker for worker in workers if (time := lift_at(worker)) and now >= time]
    # If an elastic job can train as it is, a node without GPUs would only interrupt it again and again.
    still_excluded = {
        each.node for each in status.lifecycle.suspects if has_enough_nodes and each.lacks_gpus and now < each.until
    }
    stuck = [worker for worker in stuck if not still_excluded.issuperset(worker.excluded_nodes)]
    for record in status.lifecycle.suspects:
        record.avoided &= record.node in still_excluded or not any(record.node in each.excluded_nodes for each in stuck)
    return [worker.name for worker in stuck]


def _upsert_record(status: Status, node: str, until: datetime, now: datetime) -> Suspect:
    """Returns the node's record, which it adds or renews. Expired records and the oldest beyond the limit go."""
    unexpired = {record.node: record for record in status.lifecycle.suspects if now < record.until}
    record = unexpired.pop(node, Suspect(node=node, until=until))
    record.until = max(record.until, until)
    status.lifecycle.suspects = [*unexpired.values(), record][-_MAX_RECORDS:]
    return record
