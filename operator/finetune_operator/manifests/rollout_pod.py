"""Builds a rollout pod, which is a worker's pod with another command, its own settings, and perhaps vLLM beside it."""

from functools import reduce

from finetune_api.job import FineTuneJob
from finetune_api.rollout_pods import VLLM_COMMAND, VLLM_CONTAINER, VLLM_FOLDER, VLLM_VOLUME, WORKER_VARIABLES
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.manifests import CONTAINER, Manifest
from finetune_operator.manifests.merge import merge
from finetune_operator.manifests.overlays import rollout_overlays
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import base_pod, finished_pod, own_container

_TEMPLATE = "rollouts.podTemplate"
_COMMAND = ["python", "-m", "finetune_worker.replica"]
# vLLM reads the same files as the worker's container, as the same user and with the same credentials.
_SHARED_WITH_VLLM = ("env", "envFrom", "volumeMounts", "securityContext")
# Beside vLLM, the worker's container only fetches files and passes calls on.
_FRONT_RESOURCES = {"requests": {"cpu": "500m", "memory": "1Gi"}}


def rollout_pod(job: FineTuneJob, action: CreateWorker, platform: Platform) -> Manifest:
    rollouts = job.spec.rollouts
    base = merge(base_pod(job, platform), {"spec": {"containers": [{"name": CONTAINER, "command": _COMMAND}]}})
    pod = reduce(merge, rollout_overlays(job, platform), base)
    if rollouts.engine == "vllm":
        pod = merge(_with_vllm(pod, rollouts.image or platform.vllm_image), rollouts.pod_template)
        _share_with_vllm(pod)
    else:
        pod = merge(pod, rollouts.pod_template)
    return finished_pod(pod, job, action, platform)


def _with_vllm(pod: Manifest, image: str) -> Manifest:
    """Adds vLLM's container, which takes over the sampler's resources."""
    front = own_container(pod, CONTAINER, "The chart's podTemplate")
    vllm = {"name": VLLM_CONTAINER, "image": image, "command": list(VLLM_COMMAND), "resources": front.pop("resources")}
    additions = {
        "name": CONTAINER,
        "resources": _FRONT_RESOURCES,
        "env": [{"name": name, "value": value} for name, value in WORKER_VARIABLES.items()],
        "volumeMounts": [{"name": VLLM_VOLUME, "mountPath": VLLM_FOLDER}],
    }
    return merge(pod, {"spec": {"containers": [additions, vllm], "volumes": [{"name": VLLM_VOLUME, "emptyDir": {}}]}})


def _share_with_vllm(pod: Manifest) -> None:
    """Comes after the job's template, so that a volume or a variable that it gives `worker` reaches vLLM too."""
    front, vllm = (own_container(pod, name, _TEMPLATE) for name in (CONTAINER, VLLM_CONTAINER))
    vllm |= merge({field: front[field] for field in _SHARED_WITH_VLLM if field in front}, vllm)
