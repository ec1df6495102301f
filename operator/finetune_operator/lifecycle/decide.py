"""Decides one reconcile: from a job and its observed state to a new status, actions and events."""

from datetime import datetime, timedelta

from finetune_api.job import FineTuneJob
from finetune_api.messages import Report
from finetune_api.status import Cause, Group, Status
from finetune_operator.lifecycle import (
    chart_defaults,
    deadlines,
    failure_policy,
    gang,
    node_exclusion,
    out_of_memory,
    parent_job,
    phases,
    pod_groups,
    progress,
    replicas,
    roles,
    rollout_failures,
    rollout_readiness,
    rollout_replicas,
    sizing,
    summary,
    termination,
    usage,
    validation,
)
from finetune_operator.lifecycle.actions import actions_for
from finetune_operator.lifecycle.decision import Decision, Event
from finetune_operator.lifecycle.observed import ObservedState

# An idle worker that exits while the others train is replaced after this delay.
_IDLE_REPLACEMENT_DELAY = timedelta(seconds=30)


def decide(job: FineTuneJob, observed: ObservedState, now: datetime) -> Decision:
    status = job.status.model_copy(deep=True)
    events: list[Event] = []
    _handle_edit(job, status)
    # A finished job needs this too, since its files are downloaded later.
    status.platform = observed.platform
    if not phases.is_finished(status):
        status.worker_image = status.worker_image or observed.default_image
        events += progress.record_reports(job, status, observed, now)
        events += rollout_failures.supervise(job, status, observed, now)
        events += _supervise_attempt(job, status, observed, now)
    unmet = _unmet_precondition(job, status, observed, now)
    if unmet and unmet.kind == "Invalid":
        events += failure_policy.apply(job, status, unmet, now)
    if unmet or phases.is_finished(status) or (job.spec.suspend and not status.lifecycle.group):
        replicas.scale_to_zero(status)
    else:
        events += chart_defaults.follow(job, status, observed)
        has_enough_nodes = gang.has_enough_nodes(job, status, observed)
        replicas.replace(job, status, node_exclusion.lift_for_unschedulable(status, observed, has_enough_nodes, now))
        replicas.sync(job, status, observed, now)
        rollout_replicas.sync(job, status, now)
        chart_defaults.follow_for_rollout_pods(job, status, observed)
        events += gang.release_if_timed_out(job, status, observed, now)
        events += _start_attempt(job, status, observed, now)
        deadlines.track_queued_time(job, status, observed, now)
    events += rollout_readiness.update(status, observed)
    events += phases.update_phase(job, status, observed, unmet, now)
    progress.track_suspended_time(status, now)
    status.summary = summary.summarize(status)
    usage.meter(job, status, observed, now)
    return Decision(status, actions_for(job, status, observed, now), events, _requeue_at(job, status, observed, now))


def _handle_edit(job: FineTuneJob, status: Status) -> None:
    """After an edit, clears the backoff and the node exclusions, and lets a failed job start again."""
    # Removing a label can fix an invalid job, and does not raise the generation.
    is_fixed = (
        status.phase == "Failed" and status.reason == validation.INVALID_SPEC and not validation.invalid_spec(job)
    )
    if job.metadata.generation == status.observed_generation and not is_fixed:
        return
    status.observed_generation = job.metadata.generation
    if status.phase != "Succeeded":
        failure_policy.reset_backoff(status)
        status.lifecycle.suspects = []
    if status.lifecycle.rollouts:
        status.lifecycle.rollouts.failure = None
    if status.phase == "Failed":
        status.lifecycle.revivals += 1
        status.phase, status.lifecycle.setback, status.conditions = "Pending", None, []


def _unmet_precondition(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> Cause | None:
    """Returns why a job that is between attempts should have no workers, if there is a reason."""
    if phases.is_finished(status) or status.lifecycle.group or job.spec.suspend:
        return None
    return (
        deadlines.deadline_exceeded(job, status, now)
        or validation.invalid_spec(job)
        or rollout_failures.job_failure(status)
        or parent_job.resolve(job, status, observed)
        or parent_job.resolve_continued(job, status, observed)
        or observed.unmet_precondition
    )


def _supervise_attempt(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    """Ends the current attempt once it has succeeded or terminated, and replaces the workers that cannot go on."""
    if not (group := status.lifecycle.group):
        return _handle_idle_exits(job, status, observed, now)
    if termination.has_succeeded(job, status, observed):
        status.phase, status.lifecycle.setback = "Succeeded", None
        status.lifecycle.group = status.episode_port = None
        return []
    ended = termination.terminate_if_needed(job, status, observed, now)
    if not ended:
        return _handle_idle_exits(job, status, observed, now)
    status.lifecycle.group = status.episode_port = None
    events = out_of_memory.step_down(job, status, group, ended.cause) or failure_policy.apply(
        job, status, ended.cause, now
    )
    for name in ended.unresponsive:
        node_exclusion.record_unresponsive(status, observed.workers[name], now)
    replicas.replace(job, status, ended.lost)
    # A failed job's pods stay where they are, for their logs. A job under Kueue cannot exclude nodes.
    if phases.is_finished(status) or job.queue:
        return events
    without_gpus = [observed.workers[name] for name in ended.without_gpus if name in observed.workers]
    events += node_exclusion.record_missing_gpus(status, without_gpus, now)
    replicas.replace(job, status, ended.without_gpus)
    if ended.at_fault:
        exclusions = node_exclusion.record_failure(status, observed.workers.get(ended.at_fault), ended.cause, now)
        replicas.replace(job, status, [ended.at_fault] if exclusions else [])
        events += exclusions
    return events


def _handle_idle_exits(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    """Delays the replacement of a worker that exited outside any attempt, so that a broken image cannot loop."""
    if not (exits := replicas.idle_exits(status, observed)):
        return []
    worker, cause = exits[0]
    if status.lifecycle.group:
        # The attempt keeps training without this worker, so its exit does not count as a failure.
        status.lifecycle.refill_at = now + _IDLE_REPLACEMENT_DELAY
        events = [Event(cause.reason, cause.message, warning=True)]
    else:
        events = failure_policy.apply(job, status, cause, now)
    if phases.is_finished(status) or job.queue:
        return events
    return events + node_exclusion.record_failure(status, worker, cause, now)


def _start_attempt(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    lifecycle = status.lifecycle
    if lifecycle.group or failure_policy.is_backing_off(status, now) or roles.lacks_rollout_pod(status, observed):
        return []
    if not (members := sizing.next_members(job, status, observed, now)):
        return []
    leader: Report = observed.reports[members[0]]
    lifecycle.retry_at = None
    lifecycle.group = Group(
        members=members,
        leader=f"{observed.workers[members[0]].address}:{leader.rendezvous_port}",
        what=job.spec.what_digest,
        how=job.spec.how_digest,
        step_downs=out_of_memory.step_downs(job, status),
    )
    status.attempt += 1
    status.world_size = len(members) * sizing.processes_per_node(job, status, observed)
    size = phases.describe_size(status, lifecycle.group)
    return [Event("AttemptStarted", f"Attempt {status.attempt} is starting on {size}.")]


def _requeue_at(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> datetime | None:
    """Returns the next time at which a decision could change without any change in the observed state."""
    lifecycle = status.lifecycle
    times = [
        lifecycle.retry_at,
        lifecycle.refill_at,
        lifecycle.settled_at,
        gang.timeout_at(status, observed),
        pod_groups.recreate_at(status, observed),
        deadlines.deadline_at(job, status),
        deadlines.expires_at(job, status),
        lifecycle.group and lifecycle.group.deadline,
        *(slot.retry_at for slot in roles.rollout_slots(status)),
        *map(rollout_failures.report_due_at, observed.workers.values()),
        *(worker.deletion_timestamp or node_exclusion.lift_at(worker) for worker in observed.workers.values()),
    ]
    return min((time for time in times if time and time > now), default=None)
