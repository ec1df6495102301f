"""Records which rollout pods are ready: for the attempt's leader, which calls them, and for `status.rollouts`."""

from finetune_api.messages import RolloutServer
from finetune_api.status import Cause, RolloutPods, RolloutSlot, Status
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.member_state import reported_cause
from finetune_operator.lifecycle.observed import ObservedState
from finetune_operator.lifecycle.roles import rollout_slots, title

_STARTING = "Starting"


def update(status: Status, observed: ObservedState) -> list[Event]:
    """Returns an event for a new obstacle during an attempt, which the job's own reason does not name."""
    slots, before = rollout_slots(status), status.rollouts
    if not slots and not before:
        return []
    for slot in slots:
        _update_slot(slot, observed)
    cause = hold_up(status, observed)
    status.rollouts = RolloutPods(
        replicas=len(slots),
        ready=sum(slot.is_ready for slot in slots),
        restarts=before.restarts if before else 0,
        reason=cause.reason if cause else None,
        message=cause.message if cause else None,
    )
    # The end of a pod has had its event already.
    if not cause or cause.reason == _STARTING or any(cause is slot.setback for slot in slots):
        return []
    is_new = not before or before.reason != cause.reason
    return [Event(cause.reason, cause.message, warning=True)] if is_new and status.lifecycle.group else []


def servers(status: Status, observed: ObservedState) -> list[RolloutServer] | None:
    """Returns the addresses of the ready pods, or None for a job that has no rollout pods."""
    if not (slots := rollout_slots(status)):
        return None
    ready = [(observed.workers[slot.name], slot.sampler_port) for slot in slots if slot.is_ready]
    return [
        RolloutServer(name=pod.name, address=pod.address_with(port), agent_address=pod.address_with(pod.agent_port))
        for pod, port in ready
        if port
    ]


def hold_up(status: Status, observed: ObservedState) -> Cause | None:
    """Returns why a rollout pod is not ready. A pod in trouble comes before one that is merely starting."""
    unready = [slot for slot in rollout_slots(status) if not slot.is_ready]
    if not unready:
        return None
    message = f"{title(unready[0].name)} is starting, or loading the model."
    return trouble(status, observed) or Cause(kind="Waiting", reason=_STARTING, message=message)


def trouble(status: Status, observed: ObservedState) -> Cause | None:
    """Returns what keeps a rollout pod from starting, or what ended the one that it replaces."""
    return next(filter(None, (_trouble(slot, observed) for slot in rollout_slots(status) if not slot.is_ready)), None)


def _trouble(slot: RolloutSlot, observed: ObservedState) -> Cause | None:
    if slot.has_ended:
        return slot.setback
    report = observed.reports.get(slot.name)
    if waiting := report and reported_cause(report.outcome or report.run.waiting):
        return waiting.model_copy(update={"message": f"{title(slot.name)}: {waiting.message}"})
    return observed.blocker_of(slot.name) or slot.setback


def _update_slot(slot: RolloutSlot, observed: ObservedState) -> None:
    pod, report = observed.workers.get(slot.name), observed.reports.get(slot.name)
    is_up = pod is not None and pod.state == "running" and not pod.deletion_timestamp and not slot.has_ended
    # Silence is counted only while the operator's own network works. Without any, the leader may well reach the pod.
    if not is_up or (pod and pod.is_unreachable and slot.name in observed.silences):
        slot.is_ready = False
    # An operator that has just started has no report yet, and goes by what the status says.
    elif report:
        # A pod that waits for storage stays on offer, since only the leader's next call can end that wait.
        slot.is_ready = bool(report.prepared and report.sampler_port)
        if slot.is_ready:
            slot.sampler_port, slot.setback = report.sampler_port, None
