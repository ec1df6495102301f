"""The two roles of a job's pods: workers train, and rollout pods sample for them.

A pod's name gives its role, since no template can change that.
"""

import re

from finetune_api.status import RolloutSlot, Status
from finetune_operator.lifecycle.observed import ObservedState

ROLLOUT_INDEX_PREFIX = "r"
_ROLLOUT_NAME = re.compile(rf"-{ROLLOUT_INDEX_PREFIX}\d+-\d+$")


def is_rollout_pod(name: str) -> bool:
    return _ROLLOUT_NAME.search(name) is not None


def title(name: str) -> str:
    """Returns a pod's role and name, as the subject of a sentence."""
    return f"{'Rollout pod' if is_rollout_pod(name) else 'Worker'} {name}"


def settings_of(name: str) -> str:
    """Returns the block of the spec that describes the named pod."""
    return "rollouts" if is_rollout_pod(name) else "workers"


def rollout_slots(status: Status) -> list[RolloutSlot]:
    return status.lifecycle.rollouts.slots if status.lifecycle.rollouts else []


def replica_names(status: Status) -> list[str]:
    """Returns the names of the pods of both roles that should exist."""
    return [*status.lifecycle.roster, *(slot.name for slot in rollout_slots(status))]


def wanted_names(status: Status) -> set[str]:
    """Adds the attempt's members, which stay until it has ended even if they have been replaced."""
    return {*replica_names(status), *(status.lifecycle.group.members if status.lifecycle.group else ())}


def lacks_rollout_pod(status: Status, observed: ObservedState) -> bool:
    """Whether the job needs a rollout pod and none has a place to run. One is enough to train."""
    slots = rollout_slots(status)
    pods = (observed.workers.get(slot.name) for slot in slots if not slot.has_ended)
    # A local process has no node.
    return bool(slots) and not any(pod and (pod.node or pod.state == "running") for pod in pods)
