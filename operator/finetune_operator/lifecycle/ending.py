"""Whether the attempt under way has to end, what its members are told, and why it ended."""

from dataclasses import dataclass
from datetime import datetime, timedelta
from signal import SIGTERM
from typing import Literal

from finetune_api.job import FineTuneJob
from finetune_api.messages import Outcome
from finetune_api.status import Cause, Group, Status
from finetune_operator.lifecycle.progress import leaders_report
from finetune_operator.lifecycle.seen import Seen

# Some clusters take up to 90 s to show a pod its new annotation.
ORDER_DELAY = timedelta(seconds=100)
# The first that applies is the attempt's cause. A preemption explains the crashes around it.
_PRECEDENCE = ("Invalid", "Preemption", "Waiting", "Failure", "Requested")
# Only a presumption: the kubelet signals a pod first, and says that it evicted it for its own use once it has exited.
_TERMINATED = "Terminated"
_CAUSE_KINDS: dict[str, Literal["Invalid", "Waiting", "Failure"]] = {
    "Invalid": "Invalid",
    "Waiting": "Waiting",
    "Failed": "Failure",
}


@dataclass(frozen=True)
class Verdict:
    cause: Cause
    # Members that cannot take part in another attempt.
    lost: list[str]


@dataclass(frozen=True)
class _Member:
    name: str
    outcome: Outcome | None
    departure: Cause | None
    gone: bool

    @property
    def accounted_for(self) -> bool:
        presumed = self.departure is not None and self.departure.reason == _TERMINATED
        return self.gone or (self.outcome is not None and not presumed)

    @property
    def broke_the_group(self) -> bool:
        return self.outcome.kind not in ("Stopped", "Succeeded") if self.outcome else self.gone

    @property
    def causes(self) -> list[Cause]:
        # Its part was done. Only the leader's export remains.
        if self.outcome and self.outcome.kind == "Succeeded":
            return []
        causes = [self.departure] if self.departure else []
        if self.outcome and (kind := _CAUSE_KINDS.get(self.outcome.kind)):
            causes.append(Cause(kind=kind, reason=self.outcome.reason, message=self.outcome.message))
        return causes


def has_succeeded(job: FineTuneJob, status: Status, seen: Seen) -> bool:
    report = leaders_report(job, status, seen)
    return bool(report and report.outcome and report.outcome.kind == "Succeeded")


def wind_down(job: FineTuneJob, status: Status, seen: Seen, now: datetime) -> Verdict | None:
    """Updates the group's order. The verdict waits for every member: the first to fail is often not the cause."""
    group = status.lifecycle.group
    assert group
    members = [_member(name, status.attempt, seen, now) for name in group.members]
    request = _request(job, group)
    known = group.cause if group.cause and group.cause.reason != _TERMINATED else None
    causes = [cause for cause in (known, *(c for member in members for c in member.causes), request) if cause]
    if (group.what, group.how) != (job.spec.what_digest, job.spec.how_digest):
        # The edit may well be the cure.
        causes = [cause for cause in causes if cause.kind != "Invalid"]
    group.cause = _foremost(causes)

    if group.what != job.spec.what_digest or any(member.broke_the_group for member in members):
        _order(group, "abort", now + ORDER_DELAY)
    elif group.cause or any(member.outcome and member.outcome.kind == "Stopped" for member in members):
        _order(group, "drain", now + ORDER_DELAY + timedelta(seconds=job.spec.failure_policy.grace_period_seconds))

    silent = [member.name for member in members if not member.accounted_for]
    if silent and not (group.deadline and now >= group.deadline):
        return None
    if silent:
        causes.append(Cause(kind="Preemption", reason="WorkerLost", message=f"Worker {silent[0]} no longer answers."))
    lost = [member.name for member in members if member.gone or member.name in silent]
    return Verdict(_foremost(causes) or _unexplained(members), lost)


def departure(name: str, seen: Seen) -> Cause | None:
    """Why a worker has left or is leaving, if it is."""
    worker, report = seen.workers.get(name), seen.reports.get(name)
    if worker and worker.disruption:
        return worker.disruption
    if not worker or worker.gone_at:
        return Cause(kind="Preemption", reason="Preempted", message=f"Worker {name} was deleted.")
    # An agent that was still starting left no report.
    if (report and report.terminating) or worker.exit_code == 128 + SIGTERM:
        return Cause(kind="Preemption", reason=_TERMINATED, message=f"Worker {name} was told to terminate.")
    if worker.state == "exited":
        return Cause(kind="Failure", reason="WorkerExited", message=f"Worker {name} {worker.exit_description}.")
    return None


def _member(name: str, attempt: int, seen: Seen, now: datetime) -> _Member:
    worker, report = seen.workers.get(name), seen.reports.get(name)
    gone = not worker or worker.state == "exited" or (worker.gone_at is not None and now >= worker.gone_at)
    return _Member(name, report.outcome if report and report.attempt == attempt else None, departure(name, seen), gone)


def _request(job: FineTuneJob, group: Group) -> Cause | None:
    if job.spec.suspend:
        return Cause(kind="Requested", reason="Suspending", message="Saving, before the workers are freed.")
    if (group.what, group.how) != (job.spec.what_digest, job.spec.how_digest):
        return Cause(kind="Requested", reason="Regrouping", message="The spec was edited: saving, to go on under it.")
    return None


def _foremost(causes: list[Cause]) -> Cause | None:
    return min(causes, key=lambda cause: _PRECEDENCE.index(cause.kind), default=None)


def _order(group: Group, order: Literal["drain", "abort"], deadline: datetime) -> None:
    if group.order not in (order, "abort"):
        group.order, group.deadline = order, min(deadline, group.deadline or deadline)


def _unexplained(members: list[_Member]) -> Cause:
    for member in members:
        if member.outcome and member.outcome.kind == "PeerLost":
            return Cause(kind="Failure", reason=member.outcome.reason, message=member.outcome.message)
    return Cause(kind="Preemption", reason="Preempted", message="A rank was told to terminate.")
