"""The part of a job's spec that node agents receive in their assignments."""

from typing import Any

from finetune_api import WORKER_CONTAINER
from finetune_api.gpus import Gpus, gpus_in
from finetune_api.how import Rollouts
from finetune_api.job import FineTuneJob
from finetune_api.rollout_pods import VLLM_CONTAINER
from finetune_api.spec import FOR_THE_OPERATOR, ROLLOUT_POD_FIELDS


def assigned_spec(job: FineTuneJob, processes_per_node: int | None = None, gpus: Gpus | None = None) -> dict[str, Any]:
    """Returns the spec for one pod. Where the pod's own ranks or GPUs are given, they replace the job's."""
    # Defaults are left out, so that a worker of an older release is not shown fields that were added since.
    spec = job.spec.model_dump(mode="json", exclude_defaults=True, exclude={*FOR_THE_OPERATOR, "workers", "rollouts"})
    # The number of ranks is explicit, since a worker of another release may count GPUs differently.
    workers: dict[str, Any] = {
        "nodes": job.spec.workers.nodes,
        "processesPerNode": processes_per_node or job.spec.workers.processes,
    }
    if gpus := job.spec.workers.gpus if gpus is None else gpus:
        workers["resources"] = {"limits": dict(gpus)}
    rollouts = without_pod_fields(job.spec.rollouts).model_dump(mode="json", exclude_defaults=True)
    return spec | {"workers": workers} | ({"rollouts": rollouts} if rollouts else {})


def without_pod_fields(rollouts: Rollouts) -> Rollouts:
    """Keeps only the sampler's GPUs of what rollout pods are made of. The rest may hold secrets."""
    container = VLLM_CONTAINER if rollouts.engine == "vllm" else WORKER_CONTAINER
    gpus = gpus_in(rollouts.pod_template, under=rollouts.resources.to_dict(), name=container)
    kept = rollouts.model_dump(exclude=set(ROLLOUT_POD_FIELDS))
    return Rollouts.model_validate(kept | {"resources": {"limits": dict(gpus)}})
