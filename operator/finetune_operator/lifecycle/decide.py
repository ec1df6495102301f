"""One pass over a job."""

from datetime import datetime

from finetune_api.job import FineTuneJob
from finetune_api.messages import Report
from finetune_api.status import Group, Status
from finetune_operator.lifecycle import budget, ending, phases, progress, roster
from finetune_operator.lifecycle.actions import actions_for
from finetune_operator.lifecycle.decision import Decision, Event
from finetune_operator.lifecycle.seen import Seen


def decide(job: FineTuneJob, seen: Seen, now: datetime) -> Decision:
    status = job.status.model_copy(deep=True)
    events: list[Event] = []
    _note_edit(job, status)
    if not phases.is_over(status):
        status.worker_image = status.worker_image or seen.default_image
        events += progress.absorb(job, status, seen)
        events += _supervise(job, status, seen, now)
    if phases.is_over(status) or (job.spec.suspend and not status.lifecycle.group):
        status.lifecycle.roster = []
    else:
        roster.maintain(job, status, seen)
        events += _start_attempt(job, status, seen, now)
    events += phases.describe(job, status, seen, now)
    progress.time_suspension(status, now)
    return Decision(status, actions_for(job, status, seen, now), events, _wake_at(status, seen, now))


def _note_edit(job: FineTuneJob, status: Status) -> None:
    if job.metadata.generation == status.observed_generation:
        return
    status.observed_generation = job.metadata.generation
    if status.phase != "Succeeded":
        budget.forgive(status)
    if status.phase == "Failed":
        status.phase, status.lifecycle.setback = "Pending", None


def _supervise(job: FineTuneJob, status: Status, seen: Seen, now: datetime) -> list[Event]:
    if not status.lifecycle.group:
        cause = roster.exit_while_idle(status, seen)
        return budget.charge(job, status, cause, now) if cause else []
    if ending.has_succeeded(job, status, seen):
        status.phase, status.lifecycle.group, status.lifecycle.setback = "Succeeded", None, None
        return []
    verdict = ending.wind_down(job, status, seen, now)
    if not verdict:
        return []
    roster.vacate(job, status, verdict.lost)
    status.lifecycle.group = None
    return budget.charge(job, status, verdict.cause, now)


def _start_attempt(job: FineTuneJob, status: Status, seen: Seen, now: datetime) -> list[Event]:
    state = status.lifecycle
    if state.group or budget.backs_off(status, now) or not all(roster.is_ready(name, seen) for name in state.roster):
        return []
    leader: Report = seen.reports[state.roster[0]]
    state.retry_at = None
    state.group = Group(
        members=list(state.roster),
        leader=f"{seen.workers[state.roster[0]].address}:{leader.rendezvous_port}",
        what=job.spec.what_digest,
        how=job.spec.how_digest,
    )
    status.attempt += 1
    status.world_size = len(state.roster) * job.spec.workers.processes
    return [Event("AttemptStarted", f"Attempt {status.attempt} is starting on {phases.size(status)}.")]


def _wake_at(status: Status, seen: Seen, now: datetime) -> datetime | None:
    state = status.lifecycle
    times = [
        state.retry_at,
        state.group and state.group.deadline,
        *(worker.gone_at for worker in seen.workers.values()),
    ]
    return min((time for time in times if time and time > now), default=None)
