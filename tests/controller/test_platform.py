"""What a platform team's settings make of a worker's pod."""

import pytest

from finetune_api.gpus import gpus_in
from finetune_api.messages import Assignment
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.lifecycle.validation import invalid_spec
from finetune_operator.manifests.overlays import misspelt_quantity_in, profile_problem
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import worker_pod
from tests.controller.builders import World, job

CREATE = CreateWorker("job-0", Assignment(order="wait", job_name="job", job_uid="abcdef-123"))
PLATFORM = Platform(
    worker_defaults={
        "env": [{"name": name, "value": "chart"} for name in "ABC"],
        "podTemplate": {"spec": {"nodeSelector": {"pool": "cpu", "zone": "a"}}},
    },
    worker_profiles={
        "h100": {
            "resources": {"limits": {"nvidia.com/gpu": 8, "memory": "1Ti"}},
            "env": [{"name": name, "value": "profile"} for name in "BC"],
            "podTemplate": {"spec": {"nodeSelector": {"pool": "h100"}}},
        },
        "small": {},
    },
)


def variables_of(pod):
    return {each["name"]: each.get("value") for each in pod["spec"]["containers"][0]["env"]}


def test_a_profile_lies_over_the_charts_defaults_and_under_the_job():
    own = {"env": [{"name": "C", "value": "job"}], "resources": {"limits": {"memory": "2Ti"}}}
    pod = worker_pod(job(workers={"profile": "h100", **own}), CREATE, PLATFORM)
    assert variables_of(pod).items() >= {"A": "chart", "B": "profile", "C": "job"}.items()
    assert pod["spec"]["nodeSelector"] == {"pool": "h100", "zone": "a"}
    assert pod["spec"]["containers"][0]["resources"]["limits"]["memory"] == "2Ti"
    assert gpus_in(pod) == {"nvidia.com/gpu": 8}


def test_the_published_settings_give_the_same_pod_and_hold_no_other_profile():
    mine, published = job(workers={"profile": "h100"}), Platform.model_validate_json(PLATFORM.published_for("h100"))
    assert worker_pod(mine, CREATE, published) == worker_pod(mine, CREATE, PLATFORM)
    assert (list(published.worker_profiles), Platform().published_for(None)) == (["h100"], None)


def test_an_unknown_profile_lists_the_known():
    unknown = job(workers={"profile": "a100"})
    assert "a100 is not one of the chart's worker.profiles. Choose one of: h100, small." in (
        profile_problem(unknown, PLATFORM).message
    )
    assert "defines none" in profile_problem(unknown, Platform()).message


def test_a_profiles_gpus_count_towards_the_parallel_degrees():
    strategy = {"type": "megatron", "parallelism": {"tensor": 4}}
    fits, unfit = (job(workers={"profile": name}, strategy=strategy) for name in ("h100", "small"))
    assert invalid_spec(fits) is profile_problem(fits, PLATFORM) is None
    assert "The number of ranks is 1" in profile_problem(unfit, PLATFORM).message


def test_another_profile_replaces_the_pods():
    world = World(workers={"profile": "small"})
    before = set(world.workers)
    world.edit(workers={"profile": "h100"})
    assert (len(world.workers), before & set(world.workers)) == (2, set())


def test_only_a_change_to_a_jobs_own_profile_concerns_it():
    changed = PLATFORM.model_copy(deep=True)
    changed.worker_profiles["h100"].resources["limits"]["memory"] = "2Ti"
    same = [changed.digest_for(name) == PLATFORM.digest_for(name) for name in (None, "small", "h100")]
    assert same == [True, True, False]


def test_a_jobs_labels_reach_its_pods_except_those_by_which_tools_claim_objects():
    kept = {"team": "nlp", "example.com/cost-center": "7", "app.kubernetes.io/part-of": "bot", "notfluxcd.io/a": "b"}
    claiming = (
        *("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "argocd.argoproj.io/instance", "helm.sh/chart"),
        *("kustomize.toolkit.fluxcd.io/name", "applyset.kubernetes.io/part-of", "kueue.x-k8s.io/pod-group-name"),
        *("volcano.sh/queue-name", "scheduling.x-k8s.io/pod-group", "finetune.dev/job-name", "app.kubernetes.io/name"),
    )
    pod = worker_pod(job(labels=kept | dict.fromkeys(claiming, "theirs")), CREATE, Platform())
    assert pod["metadata"]["labels"] == worker_pod(job(), CREATE, Platform())["metadata"]["labels"] | kept


def test_a_platform_that_assigns_uids_gets_a_pod_without_any():
    context = worker_pod(job(), CREATE, Platform(platform_assigns_uids=True))["spec"]["securityContext"]
    assert context["runAsNonRoot"]
    assert not {"runAsUser", "runAsGroup", "fsGroup"} & set(context)


@pytest.mark.parametrize(("claim", "mount"), [("models", "/cache"), ("runs", "/storage")])
def test_the_model_cache_is_on_its_claim_which_is_mounted_once(claim, mount):
    pod = worker_pod(job(), CREATE, Platform(model_cache_claim=claim))
    volumes = [each for each in pod["spec"]["volumes"] if each.get("persistentVolumeClaim") == {"claimName": claim}]
    (volume,) = volumes
    assert {"name": volume["name"], "mountPath": mount} in pod["spec"]["containers"][0]["volumeMounts"]
    assert variables_of(pod)["HF_HUB_CACHE"] == f"{mount}/.model-cache/hub"
    assert variables_of(pod)["FINETUNE_CACHE"] == f"{mount}/.model-cache/buckets"


@pytest.mark.parametrize(
    ("workers", "message"),
    [
        (
            {"resources": {"limits": {"memory": "16GB"}}},
            "workers.resources.limits.memory: '16GB' is not a Kubernetes quantity. Write 16Gi.",
        ),
        ({"resources": {"requests": {"cpu": "two"}}}, "workers.resources.requests.cpu: 'two'"),
        (
            {"podTemplate": {"spec": {"volumes": [{"name": "shm", "emptyDir": {"sizeLimit": "8 gib"}}]}}},
            "workers.podTemplate.spec.volumes.0.emptyDir.sizeLimit: '8 gib' is not a Kubernetes quantity. Write 8Gi.",
        ),
    ],
)
def test_a_misspelt_quantity_is_named(workers, message):
    assert misspelt_quantity_in(job(workers=workers), PLATFORM).startswith(message)


def test_sound_quantities_pass():
    limits = {"memory": "1.5Gi", "cpu": "500m", "a/b": 2, "c/d": "1e3", "ephemeral-storage": "20G"}
    assert misspelt_quantity_in(job(workers={"profile": "h100", "resources": {"limits": limits}}), PLATFORM) is None
