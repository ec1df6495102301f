import pytest

from finetune_api.messages import Assignment, Report
from finetune_operator.lifecycle.decision import Create
from finetune_operator.manifests.merge import merge
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import worker_pod
from finetune_operator.manifests.pod_status import final_report, worker_of
from tests.controller.builders import job

WAIT = Assignment(order="wait", job_name="job", job_uid="abcdef-123")


def pod(**workers):
    return worker_pod(job(workers={"image": "ours", **workers}), Create("job-0", WAIT), Platform())


def by_name(items):
    return {item["name"]: item for item in items}


def test_a_template_is_merged_by_name():
    sidecar = {"name": "sidecar", "image": "other"}
    worker = {
        "name": "worker",
        "env": [{"name": "HOME", "valueFrom": {"configMapKeyRef": {"name": "a", "key": "b"}}}],
        "volumeMounts": [{"name": "storage", "mountPath": "/models", "subPath": "models"}],
    }
    volumes = [{"name": "home", "hostPath": {"path": "/cache"}}]
    template = {"spec": {"containers": [sidecar, worker], "volumes": volumes}}
    spec = pod(env=[{"name": "A", "value": "1"}], podTemplate=template)["spec"]

    containers = by_name(spec["containers"])
    assert (containers["sidecar"], containers["worker"]["image"]) == (sidecar, "ours")
    assert by_name(containers["worker"]["env"])["HOME"] == worker["env"][0]
    assert by_name(containers["worker"]["env"])["A"]["value"] == "1"
    assert {"/storage", "/models"} <= {mount["mountPath"] for mount in containers["worker"]["volumeMounts"]}
    assert by_name(spec["volumes"])["home"] == volumes[0]


def test_a_template_cannot_change_what_the_lifecycle_depends_on():
    metadata = {"name": "mine", "ownerReferences": [], "labels": {"finetune.dev/job-uid": "other", "team": "a"}}
    changed = pod(podTemplate={"metadata": metadata, "spec": {"restartPolicy": "Always"}})
    assert changed["metadata"]["labels"].pop("team") == "a"
    assert changed == pod()


@pytest.mark.parametrize(
    ("workers", "processes"),
    [({}, 1), ({"resources": {"limits": {"amd.com/gpu": "8"}}}, 8), ({"processesPerNode": 2}, 2)],
)
def test_a_node_runs_a_rank_for_each_gpu_unless_told_otherwise(workers, processes):
    assert job(workers=workers).spec.workers.processes == processes


def observed(state, **status):
    created = merge(pod(), {"metadata": {"creationTimestamp": "2030-01-01T00:00:00Z"}})
    return {**created, "status": {"containerStatuses": [{"name": "worker", "state": state}], **status}}


def test_a_worker_has_exited_when_its_container_has_even_if_a_sidecar_runs_on():
    ended = observed({"terminated": {"exitCode": 143, "message": Report(terminating=True).to_json()}}, phase="Running")
    assert worker_of(ended).state == "exited"
    assert final_report(ended).terminating


def test_what_the_kubelet_says_is_passed_on():
    unpulled = worker_of(observed({"waiting": {"reason": "ImagePullBackOff", "message": "not found"}}))
    assert (unpulled.obstacle.reason, unpulled.state) == ("ImagePullBackOff", "pending")
    assert worker_of(observed({"waiting": {"reason": "ContainerCreating"}})).obstacle is None
    killed = observed({"terminated": {"exitCode": 137, "reason": "OOMKilled", "message": "a log line"}})
    assert "memory limit" in worker_of(killed).exit_description
    assert final_report(killed) is None


def test_an_eviction_for_the_pods_own_use_is_a_failure_and_one_for_the_nodes_sake_a_preemption():
    evicted = {"phase": "Failed", "reason": "Evicted"}
    pressure = [{"type": "DisruptionTarget", "status": "True", "reason": "TerminationByKubelet"}]
    assert worker_of(observed({}, **evicted)).disruption.kind == "Failure"
    assert worker_of(observed({}, **evicted, conditions=pressure)).disruption.kind == "Preemption"


def test_a_pod_that_the_kubelet_rejects_is_a_wait():
    rejected = observed({}, phase="Failed", reason="OutOfcpu", message="Pod was rejected: Node didn't have enough")
    assert worker_of(rejected).disruption.kind == "Waiting"
