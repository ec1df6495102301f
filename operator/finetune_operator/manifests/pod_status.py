"""Reads a worker's observed state from its pod."""

import re
from collections import Counter
from contextlib import suppress
from datetime import datetime
from typing import Literal

from finetune_api.gpus import Gpus, gpus_in
from finetune_api.job import QUEUE_LABEL
from finetune_api.messages import ASSIGNMENT_ANNOTATION, Assignment, Report
from finetune_api.rollout_pods import VLLM_CONTAINER
from finetune_api.status import Cause
from finetune_operator.lifecycle.observed import DISK_PRESSURE, NODE_PRESSURE, QUEUED, Worker
from finetune_operator.lifecycle.out_of_memory import OUT_OF_MEMORY
from finetune_operator.lifecycle.roles import is_rollout_pod, title
from finetune_operator.manifests import CONTAINER, EXCLUDED_NODES_ANNOTATION, Manifest, kueue

_NORMAL_WAITING_REASONS = ("ContainerCreating", "PodInitializing")
# The kubelet words an eviction for lack of memory, process ids, ephemeral storage or inodes like this.
_NODE_SHORTAGE = re.compile(r"The node was low on resource: ([\w-]+)")
_QUOTED_CHARACTERS = 600
_DISRUPTIONS = {
    "EvictionByEvictionAPI": ("Evicted", "was evicted"),
    "PreemptionByScheduler": ("Preempted", "was preempted by a pod of higher priority"),
    "DeletionByTaintManager": ("NodeLost", "was taken off its node, which is lost or tainted"),
    "DeletionByPodGC": ("NodeLost", "lost its node"),
}


def worker_of(pod: Manifest) -> Worker:
    metadata, status = pod["metadata"], pod.get("status", {})
    deleted_at, assignment = metadata.get("deletionTimestamp"), _assignment(metadata)
    return Worker(
        name=metadata["name"],
        state=_state(status),
        address=status.get("podIP"),
        node=pod["spec"].get("nodeName"),
        node_not_ready=_node_not_ready(status),
        created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
        scheduled_at=_scheduled_at(pod),
        finished_at=_finished_at(status),
        gpus=_gpus(pod),
        excluded_nodes=tuple(metadata.get("annotations", {}).get(EXCLUDED_NODES_ANNOTATION, "").split()),
        assigned=(assignment.order, assignment.attempt) if assignment else ("", 0),
        assigned_servers=assignment.rollout_servers if assignment else None,
        deletion_timestamp=datetime.fromisoformat(deleted_at) if deleted_at else None,
        disruption=_disruption(pod),
        blocker=_blocker(metadata, status),
        exit_code=_container_state(status).get("terminated", {}).get("exitCode"),
        exit_description=_exit_description(metadata["name"], status),
        sampler_exit=_sampler_exit(metadata["name"], status),
        oom_killed=_container_state(status).get("terminated", {}).get("reason") == "OOMKilled",
        has_sidecar=_has_sidecar(status),
        pod_group=_own_pod_group(metadata),
        has_kueue_finalizer=kueue.FINALIZER in metadata.get("finalizers", ()),
        counts_in_pod_group=status.get("phase") != "Failed" and not (deleted_at and "nodeName" not in pod["spec"]),
    )


def final_report(pod: Manifest) -> Report | None:
    """Returns the report that the node agent left as its container's termination message, if it left one."""
    with suppress(KeyError, ValueError):
        return Report.model_validate_json(_container_state(pod["status"])["terminated"]["message"])
    return None


def is_being_set_up(pod: Manifest) -> bool:
    """Whether all of the pod's containers are still waiting to be created.

    A pod whose volumes or network cannot be set up stays in this state, and only its events say why.
    """
    status = pod.get("status", {})
    waits = [entry["state"].get("waiting", {}).get("reason") for entry in _all_containers(status)]
    return bool(waits) and all(reason in _NORMAL_WAITING_REASONS for reason in waits)


def _all_containers(status: Manifest) -> tuple[Manifest, ...]:
    return *status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())


def _container_state(status: Manifest, name: str = CONTAINER) -> Manifest:
    return next((entry["state"] for entry in status.get("containerStatuses", ()) if entry["name"] == name), {})


def _has_sidecar(status: Manifest) -> bool:
    others = [entry["state"] for entry in status.get("containerStatuses", ()) if entry["name"] != CONTAINER]
    # A container whose image is still being pulled keeps the pod on its node too.
    may_start = status.get("phase") not in ("Succeeded", "Failed")
    return any("running" in state or (may_start and "waiting" in state) for state in others)


def _gpus(pod: Manifest) -> Gpus:
    of_vllm = gpus_in(pod, name=VLLM_CONTAINER) if is_rollout_pod(pod["metadata"]["name"]) else {}
    return dict(Counter(gpus_in(pod)) + Counter(of_vllm))


def _state(status: Manifest) -> Literal["pending", "running", "exited"]:
    # The worker container's state decides, since a sidecar keeps the pod's phase at Running.
    container = _container_state(status)
    if status.get("phase") in ("Succeeded", "Failed") or "terminated" in container:
        return "exited"
    return "running" if "running" in container and status.get("podIP") else "pending"


def _scheduled_at(pod: Manifest) -> datetime | None:
    if not pod["spec"].get("nodeName"):
        return None
    # A pod that was created with its node's name may have no such condition.
    scheduled = _condition(pod.get("status", {}), "PodScheduled", "True") or {}
    return datetime.fromisoformat(scheduled.get("lastTransitionTime") or pod["metadata"]["creationTimestamp"])


def _finished_at(status: Manifest) -> datetime | None:
    times = (entry["state"].get("terminated", {}).get("finishedAt") for entry in _all_containers(status))
    return max(map(datetime.fromisoformat, filter(None, times)), default=None)


def _own_pod_group(metadata: Manifest) -> str | None:
    """Returns the pod group only if the operator named it. A template may name another, whose Workload must stay."""
    group = metadata.get("labels", {}).get(kueue.GROUP_LABEL, "")
    return group if group and group.rpartition("-")[0] == metadata["name"].rsplit("-", 2)[0] else None


def _assignment(metadata: Manifest) -> Assignment | None:
    with suppress(KeyError, ValueError):
        return Assignment.model_validate_json(metadata["annotations"][ASSIGNMENT_ANNOTATION])
    return None


def _condition(status: Manifest, name: str, value: str) -> Manifest | None:
    return next((c for c in status.get("conditions", ()) if (c["type"], c["status"]) == (name, value)), None)


def _node_not_ready(status: Manifest) -> bool:
    # The node controller turns only Ready off. A kubelet would give a reason, or turn ContainersReady off too.
    unready = _condition(status, "Ready", "False")
    is_gated = unready is not None and unready.get("reason") == "ReadinessGatesNotReady"
    return bool(unready and not is_gated and _condition(status, "ContainersReady", "True"))


def _disruption(pod: Manifest) -> Cause | None:
    name, status = pod["metadata"]["name"], pod.get("status", {})
    target = _condition(status, "DisruptionTarget", "True")
    # The DisruptionTarget condition alone only announces a disruption, which may be called off.
    if target and (pod["metadata"].get("deletionTimestamp") or _state(status) == "exited"):
        if shortage := _NODE_SHORTAGE.search(said := target.get("message") or status.get("message", "")):
            reason = NODE_PRESSURE if shortage[1] in ("memory", "pids") else DISK_PRESSURE
            message = f"{title(name)} was evicted by its node: {said.strip()[:_QUOTED_CHARACTERS].rstrip('.')}."
            return Cause(kind="Preemption", reason=reason, message=message)
        reason, what = _DISRUPTIONS.get(target.get("reason", ""), ("Preempted", "was stopped by its node"))
        return Cause(kind="Preemption", reason=reason, message=f"{title(name)} {what}.")
    if _condition(status, kueue.PREEMPTED_CONDITION, "True") and pod["metadata"].get("deletionTimestamp"):
        return Cause(kind="Preemption", reason="Preempted", message=f"{title(name)} was stopped by Kueue.")
    if status.get("phase") == "Failed" and status.get("message", "").startswith("Pod was rejected"):
        message = f"{title(name)} was turned away by its node ({status.get('reason')}). {status['message']}"
        return Cause(kind="Waiting", reason="NodeRefused", message=message)
    # A node under pressure gives this reason for turning a pod away too, so that case comes first.
    if status.get("reason") == "Evicted":
        message = f"{title(name)} was evicted for its own use of the node: {status.get('message', '').strip()}"
        return Cause(kind="Failure", reason="Evicted", message=message)
    return None


def _blocker(metadata: Manifest, status: Manifest) -> Cause | None:
    name, queue = metadata["name"], metadata.get("labels", {}).get(QUEUE_LABEL)
    if problem := _condition(status, "PodScheduled", "False"):
        if queue and problem.get("reason") == "SchedulingGated":
            return Cause(kind="Waiting", reason=QUEUED, message=f"Waiting for Kueue to admit the job from {queue}.")
        what = "is not scheduled"
    else:
        waits = (entry["state"].get("waiting") for entry in _all_containers(status))
        problem = next((wait for wait in waits if wait and wait.get("reason") not in _NORMAL_WAITING_REASONS), None)
        what = "cannot start"
    if not problem:
        return None
    reason = problem.get("reason") or "Waiting"
    return Cause(kind="Waiting", reason=reason, message=f"{title(name)} {what}: {problem.get('message', reason)}")


def _sampler_exit(name: str, status: Manifest) -> Cause | None:
    if not is_rollout_pod(name) or not (ended := _container_state(status, VLLM_CONTAINER).get("terminated")):
        return None
    reason = OUT_OF_MEMORY if ended.get("reason") == "OOMKilled" else "SamplerExited"
    message = f"{title(name)}: its container {VLLM_CONTAINER} {_exit_description(name, status, VLLM_CONTAINER)}."
    return Cause(kind="Failure", reason=reason, message=message)


def _exit_description(name: str, status: Manifest, container: str = CONTAINER) -> str:
    ended = _container_state(status, container).get("terminated")
    if not ended:
        return f"did not start ({status.get('message') or status.get('reason') or 'an init container failed'})"
    if ended.get("reason") == "OOMKilled":
        cure = (
            "rollouts.resources" if is_rollout_pod(name) else "workers.resources, or shard the model with strategy.type"
        )
        return f"went over its memory limit. Raise it in {cure}"
    if ended.get("reason") in ("StartError", "ContainerCannotRun"):
        return f"could not be started: {ended.get('message', '')[:500].rstrip('.')}"
    # The description never quotes the log, which may hold a secret or training text.
    return f"exited with code {ended['exitCode']}. Its log says why"
