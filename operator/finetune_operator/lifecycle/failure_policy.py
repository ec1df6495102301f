"""Counts preemptions and failures, and decides whether the job restarts at once, backs off or fails."""

from datetime import datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, Status
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.member_state import is_node_pressure
from finetune_operator.lifecycle.roles import rollout_slots

# A job restarts at once after this many preemptions in a row without a new checkpoint. After more, it backs off.
PREEMPTIONS_BEFORE_BACKOFF = 5
_MAX_BACKOFF_SECONDS = 300
_MAX_WAITING_BACKOFF_SECONDS = 30


def apply(job: FineTuneJob, status: Status, cause: Cause, now: datetime) -> list[Event]:
    """Counts the cause of an interruption in the status, and sets the backoff or the Failed phase that follows."""
    lifecycle = status.lifecycle
    match cause.kind:
        case "Requested":
            return []
        case "Invalid":
            return _fail(status, cause)
        case "Waiting":
            lifecycle.waits += 1
            lifecycle.retry_at = now + backoff(lifecycle.waits, is_wait=True)
        case "Preemption":
            status.preemptions += 1
            lifecycle.fruitless_preemptions += 1
            if is_node_pressure(cause):
                # The job itself may be what fills the node, so a restart at once would only repeat the eviction.
                lifecycle.retry_at = now + backoff(lifecycle.fruitless_preemptions - 1)
            elif (excess := lifecycle.fruitless_preemptions - PREEMPTIONS_BEFORE_BACKOFF) > 0:
                lifecycle.retry_at = now + backoff(excess)
                cause = _no_progress(cause, lifecycle.fruitless_preemptions)
        case "Failure":
            status.failures += 1
            status.consecutive_failures += 1
            if status.consecutive_failures > job.spec.failure_policy.max_failures:
                return _fail(status, max_failures_exceeded(cause, status.consecutive_failures))
            if status.consecutive_failures > 1:
                lifecycle.retry_at = now + backoff(status.consecutive_failures - 1)
    lifecycle.setback = cause
    return [Event(cause.reason, cause.message, warning=True)]


def reset_backoff(status: Status) -> None:
    """Clears the backoff and the consecutive counts, which predict nothing after a new checkpoint or an edit."""
    status.consecutive_failures = status.lifecycle.fruitless_preemptions = status.lifecycle.waits = 0
    status.lifecycle.retry_at = None
    for slot in rollout_slots(status):
        slot.failures, slot.interruptions, slot.retry_at = 0, 0, None


def is_backing_off(status: Status, now: datetime) -> bool:
    return status.lifecycle.retry_at is not None and now < status.lifecycle.retry_at


def backoff(count: int, is_wait: bool = False) -> timedelta:
    return timedelta(seconds=min(2**count, _MAX_WAITING_BACKOFF_SECONDS if is_wait else _MAX_BACKOFF_SECONDS))


def _fail(status: Status, cause: Cause) -> list[Event]:
    status.phase, status.lifecycle.setback = "Failed", cause
    return [Event(cause.reason, cause.message, warning=True)]


def _no_progress(cause: Cause, attempts: int) -> Cause:
    message = (
        f"{attempts} attempts in a row ended before a new checkpoint. {cause.message} "
        "Save more often, or give failurePolicy.gracePeriodSeconds room for a step and a save."
    )
    return Cause(kind=cause.kind, reason="NoProgress", message=message)


def max_failures_exceeded(cause: Cause, failures: int) -> Cause:
    message = (
        f"{cause.message.rstrip('.')}. That is failure {failures} in a row, more than failurePolicy.maxFailures allows."
    )
    return Cause(kind=cause.kind, reason=cause.reason, message=message)
