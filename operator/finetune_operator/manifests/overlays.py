"""What the chart, a profile and the job itself lay over a pod, in that order."""

from functools import reduce

from finetune_api.gpus import gpus_in
from finetune_api.job import FineTuneJob
from finetune_api.messages import MAX_MESSAGE_LENGTH
from finetune_api.status import Cause
from finetune_operator.lifecycle.validation import indivisible_ranks
from finetune_operator.manifests import CONTAINER, Manifest
from finetune_operator.manifests.merge import merge
from finetune_operator.manifests.platform import Platform, WorkerProfile
from finetune_operator.manifests.quantities import misspelt_quantity


def overlays(job: FineTuneJob, platform: Platform) -> list[Manifest]:
    workers, defaults, profile = job.spec.workers, platform.worker_defaults, _profile(job, platform)
    from_job = {"env": [variable.to_dict() for variable in workers.env], "resources": workers.resources.to_dict()}
    from_job |= {name: value for name, value in (("image", workers.image), ("envFrom", workers.env_from)) if value}
    return [
        _in_container(env=defaults.env),
        defaults.pod_template,
        _in_container(env=profile.env, resources=profile.resources),
        profile.pod_template,
        _in_container(**from_job),
        workers.pod_template,
    ]


def rollout_overlays(job: FineTuneJob, platform: Platform) -> list[Manifest]:
    """Returns all that comes before rollouts.podTemplate. The sampler's container is still the one called `worker`."""
    workers, rollouts = job.spec.workers, job.spec.rollouts
    defaults, profile = platform.worker_defaults, _profile(job, platform)
    image = (rollouts.image if rollouts.engine == "builtin" else None) or workers.image
    return [
        _in_container(env=defaults.env),
        defaults.pod_template,
        _in_container(env=profile.env),
        # A profile says where the cluster's GPUs are, but its resources are sized for training.
        _without_resources(profile.pod_template),
        _in_container(**{name: value for name, value in (("image", image), ("envFrom", workers.env_from)) if value}),
        _in_container(env=[variable.to_dict() for variable in workers.env]),
        _in_container(env=[variable.to_dict() for variable in rollouts.env], resources=rollouts.resources.to_dict()),
    ]


def profile_problem(job: FineTuneJob, platform: Platform) -> Cause | None:
    """Returns why the job cannot use its profile. The job waits, since a change of the chart may be the cure."""
    workers = job.spec.workers
    if not workers.profile:
        return None
    if workers.profile not in platform.worker_profiles:
        known = ", ".join(sorted(platform.worker_profiles))
        cure = f"Choose one of: {known}." if known else "The chart defines none, so remove the field."
        message = f"workers.profile {workers.profile} is not one of the chart's worker.profiles. {cure}"
        return Cause(kind="Waiting", reason="UnknownProfile", message=message[:MAX_MESSAGE_LENGTH])
    processes = workers.processes_with(gpus_in(reduce(merge, overlays(job, platform))))
    if problem := indivisible_ranks(job, processes):
        return Cause(kind="Waiting", reason="UnfitProfile", message=f"With the profile {workers.profile}: {problem}")
    return None


def misspelt_quantity_in(job: FineTuneJob, platform: Platform) -> str | None:
    """Names the setting that holds a quantity which Kubernetes would not read, beginning with the job's own."""
    workers, profile = job.spec.workers, _profile(job, platform)
    settings = {
        "workers.resources": workers.resources.to_dict(),
        "workers.podTemplate": workers.pod_template,
        "rollouts.resources": job.spec.rollouts.resources.to_dict(),
        "rollouts.podTemplate": job.spec.rollouts.pod_template,
        f"The chart's worker.profiles.{workers.profile}": profile.to_dict(),
        "The chart's worker.defaults.podTemplate": platform.worker_defaults.pod_template,
    }
    return next(filter(None, (misspelt_quantity(value, path) for path, value in settings.items())), None)


def _profile(job: FineTuneJob, platform: Platform) -> WorkerProfile:
    return platform.worker_profiles.get(job.spec.workers.profile or "") or WorkerProfile()


def _without_resources(template: Manifest) -> Manifest:
    containers = template.get("spec", {}).get("containers")
    if not isinstance(containers, list):
        return template
    kept = [
        {key: value for key, value in each.items() if key != "resources" or each.get("name") != CONTAINER}
        for each in containers
    ]
    return template | {"spec": template["spec"] | {"containers": kept}}


def _in_container(**fields: object) -> Manifest:
    return {"spec": {"containers": [{"name": CONTAINER, **fields}]}}
