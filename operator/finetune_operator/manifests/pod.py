"""A worker's pod."""

from finetune_api import API_VERSION, KIND
from finetune_api.job import FineTuneJob
from finetune_api.messages import AGENT_PORT, ASSIGNMENT_ANNOTATION, Assignment
from finetune_operator.manifests import AVOIDS_ANNOTATION, CONTAINER, JOB_NAME_LABEL, JOB_UID_LABEL, Manifest
from finetune_operator.manifests.merge import merge

STORAGE_PATH = "/storage"
_ASSIGNMENT_PATH = "/etc/finetune"
_HOME = "/home/worker"
_USER_ID = 10001
# After the ranks' grace period, the agent needs a moment to hand over its last report.
_REPORT_SECONDS = 5


def worker_pod(job: FineTuneJob, name: str, assignment: Assignment, avoid: tuple[str, ...] = ()) -> Manifest:
    generated = {"metadata": {"labels": {"app.kubernetes.io/name": "finetune-worker"}}, "spec": _pod_spec(job)}
    owner = {
        "apiVersion": API_VERSION,
        "kind": KIND,
        "name": job.metadata.name,
        "uid": job.metadata.uid,
        "controller": True,
        "blockOwnerDeletion": True,
    }
    # The lifecycle depends on these, so they go over the template.
    fixed = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": name,
            "namespace": job.metadata.namespace,
            "labels": {JOB_NAME_LABEL: job.metadata.name, JOB_UID_LABEL: job.metadata.uid},
            "annotations": {ASSIGNMENT_ANNOTATION: assignment.to_json()},
        },
        "spec": {"restartPolicy": "Never"},
    }
    pod = merge(merge(generated, job.spec.workers.pod_template), fixed)
    pod["metadata"]["ownerReferences"] = [owner]
    return _kept_off(pod, avoid) if avoid else pod


def _kept_off(pod: Manifest, nodes: tuple[str, ...]) -> Manifest:
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    chosen = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required, {}).get("nodeSelectorTerms")
    # Terms are alternatives, so each needs them all. A requirement on a field takes only one value.
    others = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = [{**term, "matchFields": [*term.get("matchFields", ()), *others]} for term in chosen or [{}]]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}
    return merge(
        pod, {"metadata": {"annotations": {AVOIDS_ANNOTATION: " ".join(nodes)}}, "spec": {"affinity": affinity}}
    )


def _claim(job: FineTuneJob) -> str | None:
    assert job.spec.storage, "the schema requires it"
    return job.spec.storage.claim_name


def _pod_spec(job: FineTuneJob) -> Manifest:
    claim = _claim(job)
    assignment = {"path": "assignment", "fieldRef": {"fieldPath": f"metadata.annotations['{ASSIGNMENT_ANNOTATION}']"}}
    return {
        "containers": [_container(job)],
        "terminationGracePeriodSeconds": job.spec.failure_policy.grace_period_seconds + _REPORT_SECONDS,
        "automountServiceAccountToken": False,
        # A Service named `finetune` would otherwise set FINETUNE_PORT.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _USER_ID,
            "runAsGroup": _USER_ID,
            "fsGroup": _USER_ID,
            "fsGroupChangePolicy": "OnRootMismatch",
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "topologySpreadConstraints": [
            {
                "topologyKey": "kubernetes.io/hostname",
                "maxSkew": 1,
                "whenUnsatisfiable": "ScheduleAnyway",
                "labelSelector": {"matchLabels": {JOB_UID_LABEL: job.metadata.uid}},
            }
        ],
        "volumes": [
            *([{"name": "storage", "persistentVolumeClaim": {"claimName": claim}}] if claim else []),
            {"name": "assignment", "downwardAPI": {"items": [assignment]}},
            {"name": "home", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            # NCCL needs far more than a container's 64 MiB.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }


def _container(job: FineTuneJob) -> Manifest:
    workers = job.spec.workers
    env = [
        {"name": "FINETUNE_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "FINETUNE_ASSIGNMENT_FILE", "value": f"{_ASSIGNMENT_PATH}/assignment"},
        {"name": "FINETUNE_STORAGE", "value": STORAGE_PATH},
        {"name": "HOME", "value": _HOME},
        # torch asks for the user's name, and the uid may have none.
        {"name": "USER", "value": "worker"},
    ]
    mounts = {"storage": STORAGE_PATH} if _claim(job) else {}
    mounts |= {"assignment": _ASSIGNMENT_PATH, "home": _HOME, "tmp": "/tmp", "shm": "/dev/shm"}
    return {
        "name": CONTAINER,
        "image": workers.image or job.status.worker_image,
        "command": ["python", "-m", "finetune_worker.agent"],
        "env": merge(env, [variable.to_dict() for variable in workers.env], "env"),
        "envFrom": workers.env_from,
        "resources": workers.resources.to_dict(),
        "ports": [{"name": "agent", "containerPort": AGENT_PORT}],
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
