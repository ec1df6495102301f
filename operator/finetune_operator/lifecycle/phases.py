"""Sets what users read in a job's status: the phase, the reason, the message and the conditions."""

from datetime import datetime

from finetune_api.job import FineTuneJob
from finetune_api.messages import WAITING_FOR_AGENT, Outcome
from finetune_api.status import Cause, Condition, Group, Output, Phase, Status
from finetune_operator.lifecycle import roles, rollout_readiness
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.member_state import GPU_UNAVAILABLE, is_wait_for_episodes
from finetune_operator.lifecycle.observed import CHANGE_REFUSED, ObservedState
from finetune_operator.lifecycle.progress import leader_report, member_reports

# Each condition is True in the phases that are listed for it.
_CONDITIONS = {
    "Ready": ("Running", "Succeeded"),
    "Reconciling": ("Pending", "Starting", "Recovering"),
    "Stalled": ("Failed",),
    "Succeeded": ("Succeeded",),
    "Failed": ("Failed",),
}
# A change to one of these reasons emits an event here. Other changes get theirs from the policy that decides them.
_EVENT_REASONS = (
    "Training",
    "Suspending",
    "Regrouping",
    "Growing",
    "Releasing",
    "WaitingForJob",
    "Suspended",
    "Finished",
)

PhaseReasonMessage = tuple[Phase, str, str]


def is_finished(status: Status) -> bool:
    return status.phase in ("Succeeded", "Failed")


def lacks_merge(job: FineTuneJob, output: Output | None) -> bool:
    """Whether the job asks for a merged model that is not among its output."""
    return job.spec.output.merge and job.spec.trains_adapter and not (output and output.merged)


def describe_size(status: Status, group: Group) -> str:
    """Returns an attempt's size for a message, such as "2 of 3 nodes with 16 ranks"."""
    nodes, desired, ranks = len(group.members), len(status.lifecycle.roster), status.world_size
    node_count = f"{nodes} of {desired} nodes" if nodes < desired else f"{nodes} node{'s' * (nodes != 1)}"
    return f"{node_count} with {ranks} rank{'s' * (ranks != 1)}"


def update_phase(
    job: FineTuneJob, status: Status, observed: ObservedState, unmet_precondition: Cause | None, now: datetime
) -> list[Event]:
    """Brings the phase, reason, message and conditions up to date, and returns the event for a new reason."""
    phase, reason, message = _job_phase(job, status, observed, unmet_precondition)
    changed = reason != status.reason
    is_edit_ignored = phase == "Succeeded" and not changed and message != status.message
    set_phase(status, (phase, reason, message), now)
    if is_edit_ignored and (advice := _late_merge_advice(job, status)):
        return [Event("NotMerged", advice.strip(), warning=True)]
    blockers = (
        observed.unmet_precondition,
        observed.blocker,
        _first_blocker(roles.replica_names(status), observed),
        _waiting_rank(job, status, observed),
    )
    is_blocked = any(blocker and blocker.reason == reason for blocker in blockers)
    return [Event(reason, message, warning=is_blocked)] if changed and (reason in _EVENT_REASONS or is_blocked) else []


def set_phase(status: Status, phase_reason_message: PhaseReasonMessage, now: datetime) -> None:
    """Sets the phase, reason and message, and derives the conditions from them."""
    status.phase, status.reason, status.message = phase_reason_message
    since = {(condition.type, str(condition.status)): condition.last_transition_time for condition in status.conditions}
    status.conditions = [
        Condition(
            type=name,
            status="True" if status.phase in phases else "False",
            reason=status.reason,
            message=status.message,
            last_transition_time=since.get((name, str(status.phase in phases)), now.replace(microsecond=0)),
            observed_generation=status.observed_generation,
        )
        for name, phases in _CONDITIONS.items()
    ]
    final = (each.last_transition_time for each in status.conditions if each.type == status.phase)
    status.completion_time = next(final, None)


def _job_phase(
    job: FineTuneJob, status: Status, observed: ObservedState, unmet_precondition: Cause | None
) -> PhaseReasonMessage:
    lifecycle = status.lifecycle
    if status.phase == "Succeeded":
        folders = " and ".join(filter(None, (status.output.model, status.output.merged) if status.output else ()))
        return "Succeeded", "Finished", f"The trained model is in {folders}.{_late_merge_advice(job, status)}"
    if status.phase == "Failed":
        cause = lifecycle.setback or Cause(kind="Invalid", reason=str(status.reason), message=str(status.message))
        return "Failed", cause.reason, cause.message
    if lifecycle.group:
        return _phase_during_attempt(job, status, lifecycle.group, observed)
    if job.spec.suspend:
        return "Suspended", "Suspended", _suspended_message(status)
    if delay := (
        unmet_precondition
        or _unschedulable_after_gpu_failure(status, observed)
        or _first_blocker(lifecycle.roster, observed)
        or (rollout_readiness.trouble(status, observed) if roles.lacks_rollout_pod(status, observed) else None)
        or lifecycle.setback
    ):
        return "Recovering" if lifecycle.setback and _has_run(status) else "Pending", delay.reason, delay.message
    if all(name in observed.workers and observed.workers[name].state == "running" for name in lifecycle.roster):
        return "Starting", "Preparing", "The workers are loading their libraries and fetching the model."
    return "Pending", "WaitingForWorkers", "Waiting for the workers to start."


def _phase_during_attempt(
    job: FineTuneJob, status: Status, group: Group, observed: ObservedState
) -> PhaseReasonMessage:
    report = leader_report(job, status, observed)
    reported_stage = report.run.stage if report else "Loading"
    not_training, waiting = _phase_without_steps(status), _waiting_rank(job, status, observed)
    if waiting and not is_wait_for_episodes(waiting):
        return not_training, waiting.reason, waiting.message
    if observed.blocker and observed.blocker.reason == CHANGE_REFUSED:
        return status.phase if group.resumed else not_training, observed.blocker.reason, observed.blocker.message
    if group.cause and group.cause.kind == "Requested":
        return "Starting" if reported_stage == "Loading" else "Running", group.cause.reason, group.cause.message
    if group.cause and group.cause.kind == "Preemption":
        return "Recovering", group.cause.reason, group.cause.message
    if group.order != "run":
        return not_training, "Stopping", f"Attempt {status.attempt} is ending. Waiting to hear from each worker."
    if blocker := _first_blocker(group.members, observed):
        return status.phase, blocker.reason, blocker.message
    if report is None and status.phase == "Running" and group.resumed:
        # The operator has just started and has no report from the attempt's leader yet, so the status stays as it is.
        return "Running", str(status.reason), str(status.message)
    return _phase_of_healthy_attempt(job, status, group, observed)


def _phase_of_healthy_attempt(
    job: FineTuneJob, status: Status, group: Group, observed: ObservedState
) -> PhaseReasonMessage:
    report, setback = leader_report(job, status, observed), status.lifecycle.setback
    reported_stage = report.run.stage if report else "Loading"
    not_training, waiting = _phase_without_steps(status), _waiting_rank(job, status, observed)
    if waiting and waiting.reason == WAITING_FOR_AGENT:
        # The job has done its part and is Ready, which is what a script waits for before it connects.
        return "Running", waiting.reason, waiting.message
    if waiting:
        cause = rollout_readiness.hold_up(status, observed)
        return not_training, waiting.reason, f"{waiting.message} {cause.message}" if cause else waiting.message
    if reported_stage == "Training":
        missing = _first_blocker(status.lifecycle.roster, observed) or rollout_readiness.trouble(status, observed)
        why = f" {missing.message}" if missing else ""
        device = f" ({status.device})" if status.device else ""
        return "Running", "Training", f"Training with {status.strategy} on {describe_size(status, group)}{device}.{why}"
    if reported_stage == "Exporting":
        return "Running", "Exporting", "Training is done. Writing the model."
    if setback:
        return not_training, setback.reason, setback.message
    if report and report.run.runs_episodes:
        return "Starting", "Loading", "The model is loaded, and the first episodes are running."
    return "Starting", "Loading", "Loading the data and the model."


def _late_merge_advice(job: FineTuneJob, status: Status) -> str:
    if not (status.output and lacks_merge(job, status.output)):
        return ""
    return (
        " output.merge was set after the job had finished, so nothing was merged. Delete the job and apply it again, "
        "which merges without training, or run `finetune export --merge`."
    )


def _suspended_message(status: Status) -> str:
    reached, saved = (point.step if point else 0 for point in (status.progress, status.checkpoint))
    if reached > saved:
        return f"Stopped before step {reached} could be saved, so the job will go on from step {saved}."
    return f"Stopped after step {saved}, which is saved." if saved else "Stopped before the first step."


def _phase_without_steps(status: Status) -> Phase:
    return "Recovering" if _has_run(status) else "Starting"


def _has_run(status: Status) -> bool:
    return bool(status.run_id or status.failures or status.preemptions)


def _first_blocker(names: list[str], observed: ObservedState) -> Cause | None:
    """A pod that cannot be created comes first, since the others may only be waiting for it."""
    blockers = filter(None, map(observed.blocker_of, names))
    return min(blockers, key=lambda blocker: blocker is not observed.blocker, default=None)


def _unschedulable_after_gpu_failure(status: Status, observed: ObservedState) -> Cause | None:
    """Joins a GPU failure to the scheduler's message, which alone would hide why the job needs another node."""
    setback, blocker = status.lifecycle.setback, _first_blocker(status.lifecycle.roster, observed)
    if setback and blocker and (setback.reason, blocker.reason) == (GPU_UNAVAILABLE, "Unschedulable"):
        return setback.model_copy(update={"message": f"{setback.message} Looking for another node. {blocker.message}"})
    return None


def _waiting_rank(job: FineTuneJob, status: Status, observed: ObservedState) -> Outcome | None:
    """Returns what a rank of the current attempt is waiting for, such as its storage."""
    return next(filter(None, (report.run.waiting for report in member_reports(job, status, observed))), None)
