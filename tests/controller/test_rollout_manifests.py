"""What a rollout pod is made of, and what the API server and a quota make of it."""

import pytest

from finetune_api.job import QUEUE_LABEL
from finetune_api.rollout_pods import VLLM_FOLDER
from finetune_client.local.settings_file import read_settings, write_settings
from finetune_client.run_folder import RunFolder
from finetune_client.transfer.files import files_at
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.manifests import JOB_UID_LABEL, ROLE_LABEL
from finetune_operator.manifests.platform import VLLM_IMAGE, Platform
from finetune_operator.manifests.pod import BadTemplate, worker_pod
from finetune_operator.manifests.pod_status import worker_of
from finetune_operator.manifests.rollout_pod import rollout_pod
from tests.controller.builders import job
from tests.controller.chart import environment_of, pod_of, rendered
from tests.controller.test_manifests import WAIT, by_name
from tests.controller.test_rollout_pods import AGENT
from tests.support.operator_process import running_operator
from tests.support.waiting import wait_for

GPU = "nvidia.com/gpu"
NAME = "job-abcdef-r0-1"
WORKERS = {
    "image": "ours",
    "profile": "big",
    "resources": {"limits": {GPU: 8}},
    "env": [{"name": "A", "value": "workers"}, {"name": "B", "value": "workers"}],
    "envFrom": [{"secretRef": {"name": "bucket"}}],
    "podTemplate": {"spec": {"priorityClassName": "training"}},
}
PROFILE = {
    "resources": {"limits": {"rdma/ib": 1}},
    "podTemplate": {
        "spec": {
            "nodeSelector": {"pool": "a"},
            "containers": [{"name": "worker", "resources": {"limits": {"cpu": 90}}}],
        }
    },
}
PLATFORM = Platform(
    worker_defaults={"env": [{"name": "PROXY", "value": "chart"}]},
    worker_profiles={"big": PROFILE},
    model_cache_claim="models",
    namespace="default",
    service_account="operator",
)


def pod(**rollouts):
    settings = {"replicas": 1, "resources": {"limits": {GPU: 2}}, "env": [{"name": "B", "value": "rollouts"}]}
    owner = job(**AGENT, workers=WORKERS, rollouts=settings | rollouts)
    return rollout_pod(owner, CreateWorker(NAME, WAIT), PLATFORM)


def variables(container):
    return {name: variable.get("value") for name, variable in by_name(container["env"]).items()}


def test_it_has_the_workers_credentials_and_its_own_resources():
    built = pod()
    (container,) = built["spec"]["containers"]
    assert (container["image"], container["command"][-1]) == ("ours", "finetune_worker.replica")
    assert (container["resources"]["limits"], container["envFrom"]) == ({GPU: 2}, WORKERS["envFrom"])
    assert variables(container).items() >= {"A": "workers", "B": "rollouts", "PROXY": "chart"}.items()
    assert (built["spec"]["nodeSelector"], built["spec"].get("priorityClassName")) == ({"pool": "a"}, None)
    assert built["metadata"]["labels"].items() >= {ROLE_LABEL: "rollout", JOB_UID_LABEL: "abcdef-123"}.items()
    assert pod(image="other")["spec"]["containers"][0]["image"] == "other"


def test_vllm_gets_the_resources_and_all_that_the_workers_container_can_read():
    mount = {"name": "weights", "mountPath": "/weights"}
    own = [{"name": "worker", "volumeMounts": [mount]}, {"name": "vllm", "env": [{"name": "A", "value": "own"}]}]
    front, vllm = pod(engine="vllm", podTemplate={"spec": {"containers": own}})["spec"]["containers"]
    assert (front["image"], vllm["image"]) == ("ours", VLLM_IMAGE)
    assert (vllm["resources"]["limits"], front["resources"].get("limits")) == ({GPU: 2}, None)
    assert {each["mountPath"] for each in vllm["volumeMounts"]} >= {"/storage", "/cache", "/weights", VLLM_FOLDER}
    assert all(vllm[field] == front[field] for field in ("volumeMounts", "envFrom", "securityContext"))
    assert variables(vllm) == variables(front) | {"A": "own"}
    assert [each["image"] for each in pod(engine="vllm", image="other")["spec"]["containers"]] == ["ours", "other"]


@pytest.mark.parametrize("engine", ["builtin", "vllm"])
@pytest.mark.parametrize("spec", [{"serviceAccountName": "operator"}, {"containers": "none"}], ids=str)
def test_a_bad_template_is_refused_by_its_name(engine, spec):
    with pytest.raises(BadTemplate, match=r"^rollouts\.podTemplate: "):
        pod(engine=engine, podTemplate={"spec": spec})


def test_no_template_changes_a_pods_role():
    template = {"metadata": {"labels": {ROLE_LABEL: "other"}}}
    worker = worker_pod(job(workers={"podTemplate": template}), CreateWorker("job-0", WAIT), Platform())
    assert ROLE_LABEL not in worker["metadata"]["labels"]
    assert pod(podTemplate=template)["metadata"]["labels"][ROLE_LABEL] == "rollout"


def observed(**states):
    built = pod(engine="vllm")
    built["metadata"]["creationTimestamp"] = "2030-01-01T00:00:00Z"
    statuses = [{"name": name, "state": state} for name, state in states.items()]
    return worker_of(built | {"status": {"phase": "Running", "podIP": "pod", "containerStatuses": statuses}})


def test_the_state_of_vllms_container_is_observed():
    killed = observed(worker={"running": {}}, vllm={"terminated": {"exitCode": 137, "reason": "OOMKilled"}})
    assert (killed.gpus, killed.sampler_exit.reason) == ({GPU: 2}, "OutOfMemory")
    assert killed.sampler_exit.message.endswith("Raise it in rollouts.resources.")

    pulling = observed(worker={"terminated": {"exitCode": 0}}, vllm={"waiting": {"reason": "ImagePullBackOff"}})
    assert pulling.has_sidecar
    assert pulling.blocker.message.startswith(f"Rollout pod {NAME} cannot start")


def test_a_local_run_keeps_no_setting_of_the_pods_in_its_folder(tmp_path):
    folder = RunFolder(files_at(str(tmp_path)))
    write_settings(folder, job(**AGENT, rollouts={"replicas": 2, "env": [{"name": "TOKEN", "value": "a"}]}).spec)
    assert read_settings(folder) == {"rollouts": {"replicas": 2}}


@pytest.mark.control_plane
def test_the_chart_pins_the_same_vllm_as_the_operator():
    assert environment_of(pod_of(rendered({})))["FINETUNE_VLLM_IMAGE"] == VLLM_IMAGE


@pytest.mark.control_plane
def test_both_roles_pass_the_restricted_profile_form_one_pod_group_and_share_a_quota(control_plane, tenant):
    one_gpu = {"resources": {"limits": {GPU: 1}}}
    spec = {**AGENT, "workers": {"nodes": 2, **one_gpu}, "rollouts": {"engine": "vllm", "replicas": 3, **one_gpu}}

    def set_quota(gpus):
        hard = {f"requests.{GPU}": str(gpus)}
        tenant.apply({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "few"}, "spec": {"hard": hard}})
        wait_for(lambda: tenant.get("quota", "few")["status"].get("hard") == hard, "the quota to apply")

    with running_operator(control_plane.kubeconfig):
        set_quota(2)
        tenant.submit(**spec)
        message = tenant.status_when("QuotaExceeded")["message"]
        assert f"2 times 1 of requests.{GPU}, and 1 more for its rollout pods, and the whole quota is 2" in message

        set_quota(3)
        roles = [each["metadata"]["labels"].get(ROLE_LABEL, "") for each in tenant.pods_when(3).values()]
        assert sorted(roles) == ["", "", "rollout"]

        set_quota(10)
        before = tenant.pods_when(5)
        tenant.submit(labels={QUEUE_LABEL: "team"}, **spec)
        metadata = [each["metadata"] for each in tenant.pods_when(5, without=before).values()]
    assert len({each["labels"]["kueue.x-k8s.io/pod-group-name"] for each in metadata}) == 1
    assert {each["annotations"]["kueue.x-k8s.io/pod-group-total-count"] for each in metadata} == {"5"}
