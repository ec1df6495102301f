"""Builds the pod for files from the job's own worker pod, so that it has that image, those uids and those secrets."""

from typing import Any

from finetune_api.job import FineTuneJob
from finetune_api.messages import ASSIGNMENT_ANNOTATION, Assignment
from finetune_client.errors import FinetuneError
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.manifests import (
    CONTAINER,
    JOB_NAME_LABEL,
    JOB_UID_LABEL,
    PARENT_PATH,
    STORAGE_PATH,
    Manifest,
    kueue,
)
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import BadTemplate, worker_pod

NAME = "finetune-files"
# The container's other processes are killed when this first one ends, so it lets them remove their drafts before that.
_WAIT = """
import os, signal, time
signal.signal(signal.SIGTERM, lambda *_: None)
signal.pause()
try:
    os.kill(-1, signal.SIGTERM)
    for _ in range(100):
        time.sleep(0.05)
        os.kill(-1, 0)
except OSError:
    pass
"""
_POD_FIELDS = (
    *("securityContext", "imagePullSecrets", "serviceAccountName", "serviceAccount", "automountServiceAccountToken"),
    *("hostUsers", "enableServiceLinks", "dnsPolicy", "dnsConfig", "hostAliases", "restartPolicy"),
)
_CLAIM_PATHS = (STORAGE_PATH, PARENT_PATH)
_REQUIRED, _PREFERRED = (f"{kind}DuringSchedulingIgnoredDuringExecution" for kind in ("required", "preferred"))


def files_pod(job: FineTuneJob, platform: str | None, needs_environment: bool, neighbour: Manifest | None) -> Manifest:
    """`neighbour` is a pod that holds the claim, if only its node may mount that."""
    worker = _worker_pod(job, platform)
    spec = worker["spec"]
    (original,) = (each for each in spec["containers"] if each["name"] == CONTAINER)
    # Without the environment, a Secret that is still missing does not hold up an upload to a claim.
    fields = ("name", "image", "imagePullPolicy", "securityContext", *(("env", "envFrom") if needs_environment else ()))
    mounts = [
        mount
        for mount in original["volumeMounts"]
        if mount["name"] != "assignment" and (needs_environment or mount["mountPath"].startswith(_CLAIM_PATHS))
    ]
    container = _only(original, fields) | {"command": ["python", "-c", _WAIT], "volumeMounts": mounts}
    metadata = worker["metadata"]
    # The operator and Kueue would take a pod with their labels for one of the job's workers.
    labels = _without(metadata["labels"], JOB_NAME_LABEL, JOB_UID_LABEL, kueue.GROUP_LABEL)
    return {
        "metadata": {
            "labels": labels | {"app.kubernetes.io/name": NAME},
            "annotations": _without(metadata["annotations"], ASSIGNMENT_ANNOTATION),
        },
        "spec": {
            **_only(spec, _POD_FIELDS),
            "containers": [container],
            "volumes": [each for each in spec["volumes"] if any(each["name"] == mount["name"] for mount in mounts)],
            "terminationGracePeriodSeconds": 5,
            **(_beside(neighbour) if neighbour else _where_workers_go(spec, original)),
        },
    }


def _worker_pod(job: FineTuneJob, platform: str | None) -> Manifest:
    lifecycle = job.status.lifecycle.model_copy(update={"pod_group": None})
    job = job.model_copy(update={"status": job.status.model_copy(update={"lifecycle": lifecycle})})
    chart = Platform.model_validate_json(platform or "{}")
    if job.spec.workers.profile not in chart.worker_profiles:
        # The job's status will name the unknown profile, and its files can be moved without one.
        workers = job.spec.workers.model_copy(update={"profile": None})
        job = job.model_copy(update={"spec": job.spec.model_copy(update={"workers": workers})})
    action = CreateWorker(NAME, Assignment(order="wait", job_name=job.metadata.name, job_uid=job.metadata.uid))
    try:
        return worker_pod(job, action, chart)
    except BadTemplate as problem:
        raise FinetuneError(str(problem)) from None


def _beside(neighbour: Manifest) -> Manifest:
    node = {"key": "metadata.name", "operator": "In", "values": [neighbour["spec"]["nodeName"]]}
    # The node may be cordoned, which keeps new pods off it and the claim on it.
    cordon = {"key": "node.kubernetes.io/unschedulable", "operator": "Exists"}
    return {
        "affinity": {"nodeAffinity": {_REQUIRED: {"nodeSelectorTerms": [{"matchFields": [node]}]}}},
        "tolerations": [*neighbour["spec"].get("tolerations", ()), cordon],
    }


def _where_workers_go(spec: Manifest, container: Manifest) -> Manifest:
    """Prefers the workers' nodes, since a new claim is made in its first pod's zone. It does not wait for one."""
    selected = [
        {"key": key, "operator": "In", "values": [value]} for key, value in spec.get("nodeSelector", {}).items()
    ]
    terms = spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED, {}).get("nodeSelectorTerms", [])
    terms = [*terms, *([{"matchExpressions": selected}] if selected else ())]
    # Many clusters let a pod onto a GPU's node only because it asks for that GPU.
    devices = (name for name in container.get("resources", {}).get("limits", ()) if "/" in name)
    tolerations = [{"key": name, "operator": "Exists", "effect": "NoSchedule"} for name in devices]
    return {
        "affinity": {"nodeAffinity": {_PREFERRED: [{"weight": 100, "preference": term} for term in terms]}},
        "tolerations": [*spec.get("tolerations", ()), *tolerations],
    }


def _only(fields: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name in names}


def _without(fields: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
