"""Terminates an attempt: decides whether it has to stop, orders its members to drain or abort, and finds the cause."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Literal

from finetune_api.job import FineTuneJob
from finetune_api.status import Cause, Group, Status
from finetune_operator.lifecycle import (
    deadlines,
    gang,
    handover,
    phases,
    pod_groups,
    replicas,
    rollout_failures,
    sizing,
    validation,
)
from finetune_operator.lifecycle.member_state import GPU_UNAVAILABLE, TERMINATED, MemberState
from finetune_operator.lifecycle.observed import ObservedState
from finetune_operator.lifecycle.progress import leader_report

# An order travels in an annotation, and some clusters take up to 90 s to update a pod's downward API volume.
ORDER_DELAY = timedelta(seconds=100)
# The first kind that applies is the attempt's cause, because a preemption explains the crashes around it.
_PRECEDENCE = ("Invalid", "Preemption", "Waiting", "Failure", "Requested")


@dataclass(frozen=True)
class Termination:
    """Why an attempt ended without success, and which of its members have to be replaced."""

    cause: Cause
    # These members cannot take part in another attempt.
    lost: list[str]
    # These lost members stopped answering, although the cluster still considers their nodes healthy.
    unresponsive: list[str]
    # These members could not use their GPUs, whatever the attempt's cause is.
    without_gpus: list[str]
    # The failure began at this member. It is None where that is unclear.
    at_fault: str | None = None


def has_succeeded(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    report = leader_report(job, status, observed)
    if not (report and report.outcome and report.outcome.kind == "Succeeded"):
        return False
    # The Succeeded phase is final, so a merge that was asked for during the export needs one more attempt.
    return not (phases.lacks_merge(job, report.run.output) and replicas.attempt_is_outdated(job, status))


def terminate_if_needed(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> Termination | None:
    """Orders the attempt to drain or abort if it has to stop, and returns how it ended once it has.

    The result waits for every member, because the first one to fail is often not the cause.
    """
    group = status.lifecycle.group
    assert group
    members = [MemberState.of(name, status.attempt, observed, now) for name in group.members]
    is_outdated = replicas.attempt_is_outdated(job, status)
    fatal = deadlines.deadline_exceeded(job, status, now) or validation.invalid_spec(job)
    request = fatal or _user_request(job, is_outdated) or _policy_request(job, status, observed, now)
    recorded = group.cause if group.cause and group.cause.reason != TERMINATED else None
    if recorded and recorded.reason == deadlines.DEADLINE_EXCEEDED and not fatal:
        # The deadline was extended while the attempt was draining, so the job restarts as after any edit.
        recorded = _user_request(job, is_outdated=True)
    causes = [cause for cause in (recorded, *(c for member in members for c in member.causes)) if cause]
    # An edit may have corrected the invalid input, so the edited spec gets an attempt of its own.
    causes = [cause for cause in causes if not (is_outdated and cause.kind == "Invalid")] + (
        [request] if request else []
    )
    outstanding = [member for member in members if not member.has_ended]
    silent = [member for member in outstanding if observed.is_silent(member.name, job)]
    causes += [_silence_cause(job, member) for member in silent]
    group.cause = _root_cause(causes)

    deadline = now + ORDER_DELAY + timedelta(seconds=job.spec.failure_policy.grace_period_seconds)
    # A silent member's ranks may still run, so the attempt first gets time to save as a whole.
    half_grace = job.spec.failure_policy.grace_period_seconds / 2
    is_stuck = any(observed.is_silent(member.name, job, longer_by=half_grace) for member in silent)
    if is_stuck or group.what != job.spec.what_digest or any(member.broke_process_group for member in members):
        _escalate_order(group, "abort", deadline)
    elif (group.cause and not handover.is_under_way(job, status, observed, members, causes)) or any(
        member.outcome and member.outcome.kind == "Stopped" for member in members
    ):
        _escalate_order(group, "drain", deadline)

    if group.deadline and now >= group.deadline and any(_lacks_order(member, status) for member in outstanding):
        # The operator or the API server was down and did not deliver the order, so the members get their time again.
        group.deadline = deadline
    if outstanding != silent and not _should_stop_waiting(outstanding, members, group, now):
        return None
    return _termination(job, causes, members, outstanding)


def _user_request(job: FineTuneJob, is_outdated: bool) -> Cause | None:
    if job.spec.suspend:
        return Cause(kind="Requested", reason="Suspending", message="Saving, before the workers are freed.")
    if is_outdated:
        return Cause(kind="Requested", reason="Regrouping", message="The spec was edited: saving, to go on under it.")
    return None


def _policy_request(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> Cause | None:
    return (
        rollout_failures.stop_request(status)
        or gang.stop_request(status, observed, now)
        or pod_groups.stop_request(status, observed, now)
        or sizing.scale_up_request(job, status, observed, now)
    )


def _silence_cause(job: FineTuneJob, member: MemberState) -> Cause:
    seconds = job.spec.failure_policy.hang_timeout_seconds
    message = f"Worker {member.name_and_node} has not answered for {seconds} s, so it is frozen or cut off."
    return Cause(kind="Preemption", reason="WorkerLost", message=message)


def _escalate_order(group: Group, order: Literal["drain", "abort"], deadline: datetime) -> None:
    if group.order not in (order, "abort"):
        group.order, group.deadline = order, deadline


def _lacks_order(member: MemberState, status: Status) -> bool:
    group, worker = status.lifecycle.group, member.worker
    assert group
    assert worker
    return (
        worker.state == "running" and not worker.deletion_timestamp and worker.assigned != (group.order, status.attempt)
    )


def _should_stop_waiting(
    outstanding: list[MemberState], members: list[MemberState], group: Group, now: datetime
) -> bool:
    if not group.deadline or any(member.not_yet_polled for member in outstanding):
        return False
    # If another member has reported its outcome, the fault is not in the operator's own network.
    others_reported = any(member.outcome for member in members)
    return now >= group.deadline or (others_reported and all(m.worker and m.worker.is_unreachable for m in outstanding))


def _termination(
    job: FineTuneJob, causes: list[Cause], members: list[MemberState], unresponsive: list[MemberState]
) -> Termination:
    if unresponsive:
        message = f"Worker {unresponsive[0].name_and_node} no longer answers."
        causes = [*causes, Cause(kind="Preemption", reason="WorkerLost", message=message)]
    cause, at_fault = _root_cause(causes) or _fallback_cause(members), None
    stragglers = [(m.outcome.straggler, m) for m in members if m.outcome and m.outcome.straggler]
    if cause.reason == "Hang" and stragglers:
        # The first node to time out may only have been waiting for another, so all nodes' stragglers are compared.
        straggler, member = min(stragglers, key=lambda pair: pair[0].innocence)
        cause = member.failure("Hang", straggler.accusation(job.spec.failure_policy.hang_timeout_seconds))
        at_fault = member.name
    elif cause.kind == "Failure" and cause.reason != GPU_UNAVAILABLE:
        failed = [member.name for member in members if any(own.kind == "Failure" for own in member.causes)]
        at_fault = failed[0] if len(failed) == 1 else None
    unresponsive_names = [member.name for member in unresponsive]
    lost = [member.name for member in members if member.is_gone] + unresponsive_names
    without_gpus = [member.name for member in members if member.lacks_gpus]
    return Termination(cause, lost, unresponsive_names, without_gpus, at_fault)


def _root_cause(causes: list[Cause]) -> Cause | None:
    # A member without GPUs never joins the process group, which explains the failures of those that waited for it.
    return min(causes, key=lambda cause: (_PRECEDENCE.index(cause.kind), cause.reason != GPU_UNAVAILABLE), default=None)


def _fallback_cause(members: list[MemberState]) -> Cause:
    """Returns the cause of an attempt whose members only stopped or lost their peers."""
    peer_lost = [(m.outcome, m) for m in members if m.outcome and m.outcome.kind == "PeerLost"]
    if peer_lost:
        # A rank that aborted says more about the cause than the ranks that then lost their connection to it.
        outcome, member = min(peer_lost, key=lambda pair: pair[0].reason != "Crashed")
        return member.failure(outcome.reason, outcome.message)
    return Cause(kind="Preemption", reason="Preempted", message="A rank was told to terminate.")
