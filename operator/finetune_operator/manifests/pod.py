"""Builds a worker's pod from the operator's base, the chart's defaults and the job's own settings."""

from functools import reduce

from finetune_api.job import FineTuneJob
from finetune_api.messages import AGENT_PORT, ASSIGNMENT_ANNOTATION
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.lifecycle.roles import is_rollout_pod, settings_of
from finetune_operator.manifests import (
    CONTAINER,
    EXCLUDED_NODES_ANNOTATION,
    JOB_UID_LABEL,
    ROLE_LABEL,
    ROLLOUT_ROLE,
    STORAGE_PATH,
    Manifest,
    kueue,
)
from finetune_operator.manifests.labels import inherited_labels
from finetune_operator.manifests.merge import merge
from finetune_operator.manifests.overlays import overlays, profile_problem
from finetune_operator.manifests.ownership import owned_by
from finetune_operator.manifests.platform import Platform

_ASSIGNMENT_PATH = "/etc/finetune"
_HOME = "/home/worker"
_CACHE_PATH = "/cache"
# The dot keeps this folder apart from the run folders, if the cache shares their claim.
_CACHE_FOLDER = ".model-cache"
_USER_ID = 10001
# After the ranks' grace period, the node agent needs a moment to write its last report.
_REPORT_SECONDS = 5


class BadTemplate(Exception):
    """A job's settings give a pod that is malformed or not allowed. The message names the field."""


def worker_pod(job: FineTuneJob, action: CreateWorker, platform: Platform) -> Manifest:
    pod = reduce(merge, overlays(job, platform), base_pod(job, platform))
    return finished_pod(pod, job, action, platform)


def base_pod(job: FineTuneJob, platform: Platform) -> Manifest:
    """Returns what the pods of both roles start from."""
    if problem := profile_problem(job, platform):
        raise BadTemplate(problem.message)
    labels = inherited_labels(job.metadata.labels) | {"app.kubernetes.io/name": "finetune-worker"}
    return {"metadata": {"labels": labels}, "spec": _pod_spec(job, platform)}


def finished_pod(pod: Manifest, job: FineTuneJob, action: CreateWorker, platform: Platform) -> Manifest:
    """Adds the fields that the lifecycle depends on. They are merged last, so that no template can change them."""
    owned = owned_by(job, action.name)
    fixed = {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            **owned,
            "labels": owned["labels"] | {ROLE_LABEL: ROLLOUT_ROLE if is_rollout_pod(action.name) else None},
            "generateName": None,
            "annotations": {ASSIGNMENT_ANNOTATION: action.assignment.to_json(), EXCLUDED_NODES_ANNOTATION: None},
        },
        "spec": {"restartPolicy": "Never"},
    }
    pod = reduce(merge, [pod, {"metadata": kueue.group_metadata(job)}, fixed])
    pod["metadata"]["ownerReferences"] = owned["ownerReferences"]
    template = f"{settings_of(action.name)}.podTemplate"
    own_container(pod, CONTAINER, template)
    _refuse_operators_account(pod, platform, template)
    # A pod with a nodeName gets no exclusions, or an excluded node would reject it again and again.
    return (
        _with_excluded_nodes(pod, action.excluded_nodes)
        if action.excluded_nodes and not pod["spec"].get("nodeName")
        else pod
    )


def own_container(pod: Manifest, name: str, template: str) -> Manifest:
    """Returns one of the operator's containers in the pod, after removing any restart policy that it has been given."""
    containers = pod["spec"].get("containers") if isinstance(pod.get("spec"), dict) else None
    named = {c.get("name"): c for c in containers if isinstance(c, dict)} if isinstance(containers, list) else {}
    if name not in named:
        raise BadTemplate(f"{template}: spec.containers has to be a list of named containers. Ours is called {name}.")
    for field in ("restartPolicy", "restartPolicyRules"):
        named[name].pop(field, None)
    return named[name]


def _refuse_operators_account(pod: Manifest, platform: Platform, template: str) -> None:
    accounts = (pod["spec"].get("serviceAccountName"), pod["spec"].get("serviceAccount"))
    if pod["metadata"]["namespace"] == platform.namespace and (platform.service_account or "") in accounts:
        raise BadTemplate(
            f"{template}: {platform.service_account} is the operator's service account. Give the job one of its own."
        )


def _with_excluded_nodes(pod: Manifest, nodes: tuple[str, ...]) -> Manifest:
    required = "requiredDuringSchedulingIgnoredDuringExecution"
    user_terms = pod["spec"].get("affinity", {}).get("nodeAffinity", {}).get(required, {}).get("nodeSelectorTerms")
    # The terms are ORed, so each needs every exclusion. A matchFields requirement takes only one value.
    exclusions = [{"key": "metadata.name", "operator": "NotIn", "values": [node]} for node in nodes]
    terms = [{**term, "matchFields": [*term.get("matchFields", ()), *exclusions]} for term in user_terms or [{}]]
    affinity = {"nodeAffinity": {required: {"nodeSelectorTerms": terms}}}
    return merge(
        pod, {"metadata": {"annotations": {EXCLUDED_NODES_ANNOTATION: " ".join(nodes)}}, "spec": {"affinity": affinity}}
    )


def _claims(job: FineTuneJob, platform: Platform) -> list[tuple[str, str, Manifest]]:
    """Returns the volume name, the mount path and the volume source of each claim that the pod mounts."""
    storage, lifecycle = job.spec.storage, job.status.lifecycle
    claims: list[tuple[str, str, Manifest]] = []
    if storage and storage.claim_name:
        claims.append(("storage", STORAGE_PATH, {"claimName": storage.claim_name}))
    parents = {
        each.folder.rpartition("/")[0]: each.claim_name for each in (lifecycle.parent, lifecycle.continued) if each
    }
    claims += [(path[1:], path, {"claimName": claim, "readOnly": True}) for path, claim in parents.items() if claim]
    # A pod that mounts one claim as two volumes may never start.
    if platform.model_cache_claim not in (None, *(source["claimName"] for _, _, source in claims)):
        claims.append(("model-cache", _CACHE_PATH, {"claimName": platform.model_cache_claim}))
    return claims


def _cache_variables(job: FineTuneJob, platform: Platform) -> list[Manifest]:
    """Points the downloads at the shared cache. A Hub token and a model's own code stay in the pod's home."""
    for _, path, source in _claims(job, platform):
        if source["claimName"] == platform.model_cache_claim and not source.get("readOnly"):
            folders = {"HF_HUB_CACHE": "hub", "FINETUNE_CACHE": "buckets"}
            return [{"name": name, "value": f"{path}/{_CACHE_FOLDER}/{folder}"} for name, folder in folders.items()]
    return []


def _pod_spec(job: FineTuneJob, platform: Platform) -> Manifest:
    ids = () if platform.platform_assigns_uids else ("runAsUser", "runAsGroup", "fsGroup")
    assignment = {"path": "assignment", "fieldRef": {"fieldPath": f"metadata.annotations['{ASSIGNMENT_ANNOTATION}']"}}
    return {
        "containers": [_container(job, platform)],
        "terminationGracePeriodSeconds": job.spec.failure_policy.grace_period_seconds + _REPORT_SECONDS,
        "automountServiceAccountToken": False,
        # A Service named `finetune` would otherwise set FINETUNE_PORT.
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            **dict.fromkeys(ids, _USER_ID),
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
            *({"name": name, "persistentVolumeClaim": source} for name, _, source in _claims(job, platform)),
            {"name": "assignment", "downwardAPI": {"items": [assignment]}},
            {"name": "home", "emptyDir": {}},
            {"name": "tmp", "emptyDir": {}},
            # NCCL needs far more than a container's 64 MiB.
            {"name": "shm", "emptyDir": {"medium": "Memory"}},
        ],
    }


def _container(job: FineTuneJob, platform: Platform) -> Manifest:
    env = [
        {"name": "FINETUNE_ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}},
        {"name": "FINETUNE_ASSIGNMENT_FILE", "value": f"{_ASSIGNMENT_PATH}/assignment"},
        {"name": "FINETUNE_STORAGE", "value": STORAGE_PATH},
        {"name": "HOME", "value": _HOME},
        # torch asks for the user's name, and the uid may have none.
        {"name": "USER", "value": "worker"},
        *_cache_variables(job, platform),
    ]
    mounts = {name: path for name, path, _ in _claims(job, platform)}
    mounts |= {"assignment": _ASSIGNMENT_PATH, "home": _HOME, "tmp": "/tmp", "shm": "/dev/shm"}
    return {
        "name": CONTAINER,
        "image": job.status.worker_image,
        "command": ["python", "-m", "finetune_worker.agent"],
        "env": env,
        "ports": [{"name": "agent", "containerPort": AGENT_PORT}],
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": name, "mountPath": path} for name, path in mounts.items()],
    }
