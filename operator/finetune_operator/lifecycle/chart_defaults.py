"""Lets a corrected chart reach the jobs that it holds up, and leaves alone the pods that work."""

from finetune_api.base import digest_of
from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_operator.lifecycle import failure_policy, replicas, roles
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.observed import QUEUED, ObservedState

_CHANGED = Event("DefaultsChanged", "The chart's settings for workers have changed, so the waiting pods are replaced.")


def follow(job: FineTuneJob, status: Status, observed: ObservedState) -> list[Event]:
    """Replaces the pods that were made from earlier settings of the chart, where those may be what holds them up."""
    lifecycle = status.lifecycle
    # The first release recorded no digest, and an upgrade alone is no reason to replace a pod.
    lifecycle.chart_defaults = lifecycle.chart_defaults or observed.chart_defaults
    # Whether the pods of a first attempt have to go shows only when it has ended.
    if lifecycle.group and not status.run_id:
        return []
    # An edit of the job replaces the pods in any case, and may be all that has changed the digest.
    is_edited = lifecycle.shape != replicas.pod_template_hash(job, status)
    update = _replace_pending_pods if status.run_id else _start_afresh
    return [_CHANGED] if update(job, status, observed) and not is_edited else []


def follow_for_rollout_pods(job: FineTuneJob, status: Status, observed: ObservedState) -> None:
    """Does the same for rollout pods, also during an attempt, which may be waiting for just these."""
    image = observed.vllm_image if job.spec.rollouts.engine == "vllm" and not job.spec.rollouts.image else None
    # Within a pod group, Kueue lets a replacement differ in its image but not in where it may run.
    digest = digest_of({"defaults": None if job.queue else observed.chart_defaults, "image": image})
    slots = roles.rollout_slots(status)
    outdated = [slot.name for slot in slots if slot.chart_defaults not in (None, digest) and not slot.sampler_port]
    blockers = {name: observed.workers[name].blocker for name in outdated if name in observed.workers}
    replicas.replace(job, status, [name for name, blocker in blockers.items() if blocker and blocker.reason != QUEUED])
    for slot in slots:
        slot.chart_defaults = slot.chart_defaults or digest


def _start_afresh(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    """A job that has finished no step has no reason to keep anything, so it also takes the new default image."""
    lifecycle = status.lifecycle
    has_pods = any(name in observed.workers for name in roles.replica_names(status))
    has_new_defaults = lifecycle.chart_defaults != observed.chart_defaults
    # Every upgrade brings a new image, which is not worth a job's place in its queue.
    blockers = filter(None, map(observed.blocker_of, lifecycle.roster))
    is_blocked = any(has_new_defaults or blocker.reason != QUEUED for blocker in blockers)
    if has_pods and not (lifecycle.setback or is_blocked):
        return False
    has_new_image = status.worker_image != observed.default_image and not job.spec.workers.image
    is_outdated = has_new_image or has_new_defaults
    status.worker_image, lifecycle.chart_defaults = observed.default_image, observed.chart_defaults
    if not (has_pods and is_outdated):
        return False
    failure_policy.reset_backoff(status)
    replicas.replace_all(status)
    return True


def _replace_pending_pods(job: FineTuneJob, status: Status, observed: ObservedState) -> bool:
    lifecycle = status.lifecycle
    if lifecycle.chart_defaults == observed.chart_defaults:
        return False
    workers = (observed.workers[name] for name in lifecycle.roster if name in observed.workers)
    pending = [worker for worker in workers if worker.state == "pending"]
    # A pod that is on its way may yet turn out to be blocked, so the old digest stays until it has started.
    if pending and (not any(worker.blocker for worker in pending) or (job.queue and lifecycle.group)):
        return False
    lifecycle.chart_defaults = observed.chart_defaults
    if pending and job.queue:
        # Kueue wants all the pods of a group alike.
        replicas.replace_all(status)
    else:
        replicas.replace(job, status, [worker.name for worker in pending])
    return bool(pending)
