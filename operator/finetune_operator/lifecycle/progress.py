"""Records in the status what the members report: progress, checkpoints, lost steps and goodput."""

from datetime import datetime

from finetune_api.job import FineTuneJob
from finetune_api.messages import Report, Resumption, RunReport
from finetune_api.status import Clock, Status
from finetune_operator.lifecycle import failure_policy
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.observed import ObservedState


def member_reports(job: FineTuneJob, status: Status, observed: ObservedState, first: int | None = None) -> list[Report]:
    """Returns the reports about the current attempt, from all of its members or only from the `first` few."""
    group = status.lifecycle.group
    # An attempt that trains an outdated spec must not set runId, which would make the edited spec immutable.
    if not group or group.what != job.spec.what_digest:
        return []
    reports = map(observed.reports.get, group.members[:first])
    return [report for report in reports if report and report.attempt == status.attempt]


def leader_report(job: FineTuneJob, status: Status, observed: ObservedState) -> Report | None:
    """Returns the report about the current attempt from its first member, which runs rank 0."""
    return next(iter(member_reports(job, status, observed, first=1)), None)


def record_reports(job: FineTuneJob, status: Status, observed: ObservedState, now: datetime) -> list[Event]:
    # Any member may report a checkpoint, because a survivor can save an emergency checkpoint after the leader is lost.
    checkpoints = (report.run.checkpoint for report in member_reports(job, status, observed) if report.run.checkpoint)
    if newest := max(checkpoints, key=lambda checkpoint: checkpoint.step, default=None):
        if newest.step > (status.checkpoint.step if status.checkpoint else 0):
            failure_policy.reset_backoff(status)
            status.lifecycle.saved_at = now.replace(microsecond=0)
        status.checkpoint = newest
    report, group = leader_report(job, status, observed), status.lifecycle.group
    # The flag is stored in advance, since a container that is OOM-killed leaves no report.
    if group and any(each.run.can_step_down for each in member_reports(job, status, observed)):
        group.can_step_down = True
    if not report or not group:
        return []
    run, events = report.run, []
    if run.resumption and not group.resumed:
        group.resumed = True
        events = _record_resumption(status, run.resumption, run.warning)
    events += [Event(notice.reason, notice.message, warning=True) for notice in run.notices[group.notices :]]
    group.notices = max(group.notices, len(run.notices))
    if run.stage != "Loading" and group.order == "run":
        status.lifecycle.setback = None
    for name in ("run_id", "strategy", "device", "data", "progress", "evaluation", "output"):
        if (value := getattr(run, name)) is not None:
            setattr(status, name, value)
    status.episode_port = None if report.outcome else run.episode_port
    if run.tokens is not None:
        status.usage.tokens = run.tokens
    _update_goodput(status, run)
    return events


def track_suspended_time(status: Status, now: datetime) -> None:
    """Moves the goodput clock's start on by the time spent suspended, so that a suspension does not lower goodput."""
    if not (clock := status.lifecycle.clock):
        return
    if status.phase == "Suspended":
        clock.suspended_at = clock.suspended_at or now.timestamp()
    elif clock.suspended_at:
        clock.since, clock.suspended_at = clock.since + now.timestamp() - clock.suspended_at, None


def _record_resumption(status: Status, resumption: Resumption, warning: str | None) -> list[Event]:
    # The status may know of later steps than the run folder, if an attempt rebuilt the folder and died unreported.
    reached = max(resumption.reached_step, status.progress.step if status.progress else 0)
    lost = max(0, reached - resumption.step)
    status.lost_steps += lost
    status.resumed_from_step = resumption.step or None
    if not status.lifecycle.clock:
        status.lifecycle.clock = Clock(since=resumption.time, inherited_seconds=resumption.kept_seconds)
    events = [Event("CheckpointDamaged", warning, warning=True)] if warning else []
    if resumption.step or lost:
        events.append(Event("Resumed", f"Going on from step {resumption.step}, with {lost} steps to do again."))
    return events


def _update_goodput(status: Status, run: RunReport) -> None:
    clock = status.lifecycle.clock
    if clock and run.kept_seconds and run.step_ended_at and run.step_ended_at > clock.since:
        ratio = (run.kept_seconds - clock.inherited_seconds) / (run.step_ended_at - clock.since)
        # The ratio is clamped, because the nodes' clocks differ a little.
        status.goodput = round(min(1.0, max(0.0, ratio)), 3)
