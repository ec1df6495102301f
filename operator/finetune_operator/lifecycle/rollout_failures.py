"""Finds the rollout pods that have ended, and decides whether each is replaced at once, later, or fails the job.

Each index has counts and a backoff of its own, so one bad node neither ends the attempt nor delays the other pods.
"""

from datetime import datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, RolloutSlot, Status
from finetune_operator.lifecycle import failure_policy, node_exclusion, rollout_replicas
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.member_state import GPU_UNAVAILABLE, is_node_pressure, reported_cause, shutdown_cause
from finetune_operator.lifecycle.observed import ObservedState, Worker
from finetune_operator.lifecycle.out_of_memory import OUT_OF_MEMORY
from finetune_operator.lifecycle.roles import title

# Once its sampler's container has ended, a pod gets this long to report why. It can read that container's output.
_REPORT_DELAY = timedelta(seconds=10)


def supervise(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    """Counts each ended pod once, and marks its slot for `rollout_replicas.sync` to fill again."""
    roster = status.lifecycle.rollouts
    # An edit may have corrected the fault, and replaces the pods in any case.
    if not roster or rollout_replicas.are_outdated(job, status):
        return []
    events = []
    for slot in roster.slots[: job.spec.rollout_replicas]:
        if slot.has_ended or not (cause := _end_of(slot, job, observed, now)):
            continue
        _count(slot, cause, now)
        if fatal := _fatal(job, slot, cause, roster.slots, observed):
            roster.failure = roster.failure or fatal
            continue
        if status.rollouts:
            status.rollouts.restarts += 1
        events.append(Event("RolloutPodLost", cause.message, warning=True))
        # A job under Kueue cannot exclude nodes.
        if not job.queue and (pod := observed.workers.get(slot.name)):
            events += _suspect_node(status, pod, cause, now)
    return events


def job_failure(status: Status) -> Cause | None:
    """Returns the cause with which the rollout pods fail the job, once its attempt has saved."""
    return status.lifecycle.rollouts.failure if status.lifecycle.rollouts else None


def stop_request(status: Status) -> Cause | None:
    """Asks the attempt to save first. That is not the failure yet, so an edit that comes meanwhile averts it."""
    if not (failure := job_failure(status)):
        return None
    return Cause(kind="Requested", reason="Stopping", message=f"Saving, before the job fails. {failure.message}")


def report_due_at(pod: Worker) -> datetime | None:
    return pod.finished_at + _REPORT_DELAY if pod.sampler_exit and pod.finished_at else None


def _end_of(slot: RolloutSlot, job: FineTuneJob, observed: ObservedState, now: datetime) -> Cause | None:
    """Returns why the slot's pod will serve no more, or None if it may."""
    name = slot.name
    pod, report = observed.workers.get(name), observed.reports.get(name)
    if not pod and not report and not slot.sampler_port:
        # A pod that was never heard of is taken as not yet created.
        return None
    shutdown, reported = shutdown_cause(name, observed), reported_cause(report.outcome if report else None)
    is_invalid, sampler_exit = reported and reported.kind == "Invalid", pod.sampler_exit if pod else None
    if shutdown and shutdown.kind == "Preemption" and not is_invalid:
        return shutdown
    # Only the kubelet knows that it was the memory limit.
    if sampler_exit and sampler_exit.reason == OUT_OF_MEMORY:
        return sampler_exit
    # A pod that waits, as for the Hub, tries again by itself for as long as it runs.
    if reported and (reported.kind != "Waiting" or shutdown):
        return reported.model_copy(update={"message": f"{title(name)}: {reported.message}"})
    if observed.is_silent(name, job):
        seconds = job.spec.failure_policy.hang_timeout_seconds
        message = f"{title(name)} has not answered for {seconds} s, so it is frozen or cut off."
        return Cause(kind="Preemption", reason="WorkerLost", message=message)
    due_at = report_due_at(pod) if pod else None
    return shutdown or (sampler_exit if not due_at or now >= due_at else None)


def _count(slot: RolloutSlot, cause: Cause, now: datetime) -> None:
    if cause.kind == "Failure":
        slot.failures += 1
        delay = failure_policy.backoff(slot.failures - 1) if slot.failures > 1 else timedelta()
    else:
        slot.interruptions += 1
        may_repeat = cause.kind != "Preemption" or is_node_pressure(cause)
        excess = slot.interruptions - (0 if may_repeat else failure_policy.PREEMPTIONS_BEFORE_BACKOFF)
        delay = failure_policy.backoff(excess, is_wait=cause.kind == "Waiting") if excess > 0 else timedelta()
    slot.has_ended, slot.is_ready, slot.setback, slot.retry_at = True, False, cause, now + delay


def _fatal(
    job: FineTuneJob, slot: RolloutSlot, cause: Cause, slots: list[RolloutSlot], observed: ObservedState
) -> Cause | None:
    if cause.kind == "Invalid":
        return cause
    if cause.kind != "Failure" or slot.failures <= job.spec.failure_policy.max_failures:
        return None
    # The job trains on for as long as another pod serves, or is starting with nothing against it.
    if any(other.is_ready or not (other.failures or observed.blocker_of(other.name)) for other in slots):
        return None
    return failure_policy.max_failures_exceeded(cause, slot.failures).model_copy(update={"kind": "Invalid"})


def _suspect_node(status: Status, pod: Worker, cause: Cause, now: datetime) -> list[Event]:
    if cause.reason == GPU_UNAVAILABLE:
        return node_exclusion.record_missing_gpus(status, [pod], now)
    if cause.reason == "WorkerLost":
        node_exclusion.record_unresponsive(status, pod, now)
    return node_exclusion.record_failure(status, pod, cause, now) if cause.kind == "Failure" else []
