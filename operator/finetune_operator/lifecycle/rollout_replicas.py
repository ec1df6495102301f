"""Keeps the list of rollout pods that should exist, which the status stores as `lifecycle.rollouts`.

Rollout pods take no part in an attempt's process group, so they are added, removed and replaced while it trains.
"""

from datetime import datetime

from finetune_api.base import digest_of
from finetune_api.job import FineTuneJob
from finetune_api.spec import ROLLOUT_POD_FIELDS
from finetune_api.status import RolloutRoster, RolloutSlot, Status
from finetune_operator.lifecycle import replicas


def shape(job: FineTuneJob, status: Status) -> str:
    """Returns a digest of all that a rollout pod is made from, or reads once when it starts."""
    spec, lifecycle = job.spec, status.lifecycle
    return digest_of(
        {
            "what": spec.what_digest,
            "rollouts": spec.rollouts.digest({"engine", "tensor_parallel", *ROLLOUT_POD_FIELDS}),
            "workers": spec.workers.digest({"profile", "image", "env", "env_from"}),
            "grace": spec.failure_policy.grace_period_seconds,
            "parents": [parent and parent.folder for parent in (lifecycle.parent, lifecycle.continued)],
            "group": lifecycle.pod_group,
        }
    )


def are_outdated(job: FineTuneJob, status: Status) -> bool:
    roster = status.lifecycle.rollouts
    return roster is not None and roster.shape != shape(job, status)


def sync(job: FineTuneJob, status: Status, now: datetime) -> None:
    """Applies rollouts.replicas and the pods' shape, and replaces the pods whose backoff is over."""
    lifecycle, count = status.lifecycle, job.spec.rollout_replicas
    # An attempt that is draining after an edit keeps its samplers, and may still finish its step.
    if replicas.attempt_is_outdated(job, status):
        return
    if not count:
        lifecycle.rollouts = None
        return
    if not lifecycle.rollouts or are_outdated(job, status):
        lifecycle.rollouts = RolloutRoster(shape=shape(job, status))
    roster = lifecycle.rollouts
    # An empty name marks an index that gets its first pod below.
    roster.slots = roster.slots[:count] + [RolloutSlot(name="") for _ in range(count - len(roster.slots))]
    if not roster.failure:
        replicas.replace(job, status, [slot.name for slot in roster.slots if _needs_new_pod(slot, now)])


def _needs_new_pod(slot: RolloutSlot, now: datetime) -> bool:
    return not slot.name or (slot.has_ended and (not slot.retry_at or now >= slot.retry_at))
