"""The Helm chart, installed on a real API server."""

import json
from collections.abc import Iterator

import pytest
from ruamel.yaml import YAML

from tests.support.cluster import Cluster
from tests.support.cluster.checkout import CHART
from tests.support.cluster.fixtures import running_control_plane
from tests.support.waiting import wait_for

pytestmark = pytest.mark.control_plane

RELEASE = "finetune-operator"
NAMESPACE = "finetune-system"
ACCOUNT = f"system:serviceaccount:{NAMESPACE}:{RELEASE}"
JOB = {
    "apiVersion": "finetune.dev/v1alpha1",
    "kind": "FineTuneJob",
    "metadata": {"name": "example"},
    "spec": {
        "model": {"name": "org/model"},
        "data": {"train": [{"path": "chats.jsonl"}]},
        "storage": {"claimName": "training"},
    },
}


@pytest.fixture(scope="module")
def plane(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """Not the shared one: Helm refuses to install over a CRD that another test has applied."""
    with running_control_plane(tmp_path_factory.mktemp("chart")) as plane:
        plane.kubectl("create", "namespace", NAMESPACE)
        plane.kubectl("label", "namespace", NAMESPACE, "pod-security.kubernetes.io/enforce=restricted")
        install(plane)
        yield plane


def install(plane: Cluster) -> None:
    plane.helm("install", RELEASE, CHART, namespace=NAMESPACE)
    plane.kubectl("wait", "crd/finetunejobs.finetune.dev", "--for=condition=Established")


def rendered_pod_spec(plane: Cluster, values: dict) -> dict:
    rendered = plane.helm(
        "template", RELEASE, CHART, "--show-only=templates/deployment.yaml", "--values=-", input=json.dumps(values)
    )
    return YAML(typ="safe").load(rendered.stdout)["spec"]["template"]["spec"]


def images_of(pod_spec: dict) -> tuple[str, str]:
    (container,) = pod_spec["containers"]
    environment = {variable["name"]: variable.get("value") for variable in container["env"]}
    return container["image"], environment["FINETUNE_WORKER_IMAGE"]


def rights_of(plane: Cluster, user: str) -> set[tuple[str, str, str]]:
    review = {
        "apiVersion": "authorization.k8s.io/v1",
        "kind": "SelfSubjectRulesReview",
        "spec": {"namespace": NAMESPACE},
    }
    answer = plane.kubectl("create", f"--as={user}", "--validate=false", "-f-", "-ojson", input=json.dumps(review))
    return {
        (group, resource, verb)
        for rule in json.loads(answer.stdout)["status"]["resourceRules"]
        for group in rule["apiGroups"]
        for resource in rule["resources"]
        for verb in rule["verbs"]
    }


def test_chart_lints(plane):
    assert "0 chart(s) failed" in plane.helm("lint", "--strict", CHART).stdout


def test_operator_pod_is_admitted_under_the_restricted_profile(plane):
    pods = wait_for(lambda: plane.get("pods", namespace=NAMESPACE)["items"], "the operator's pod", timeout=20)

    assert [pod["spec"]["serviceAccountName"] for pod in pods] == [RELEASE]
    assert pods[0]["spec"]["containers"][0]["securityContext"]["readOnlyRootFilesystem"]


def test_both_images_default_to_the_app_version(plane):
    version = YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"]

    assert images_of(rendered_pod_spec(plane, {})) == (f"finetune-operator:{version}", f"finetune-worker:{version}")


def test_values_reach_the_pod(plane):
    placement = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
    }
    images = {"image": {"repository": "a/b", "tag": "1"}, "worker": {"image": {"repository": "c/d", "tag": "2"}}}

    pod_spec = rendered_pod_spec(plane, placement | images | {"resources": {"limits": {"memory": "1Gi"}}})

    assert {field: pod_spec[field] for field in placement} == placement
    assert images_of(pod_spec) == ("a/b:1", "c/d:2")
    assert pod_spec["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}


def test_service_account_has_exactly_the_rights_that_the_operator_needs(plane):
    granted = rights_of(plane, ACCOUNT) - rights_of(plane, f"system:serviceaccount:{NAMESPACE}:default")

    assert granted == {
        *(("finetune.dev", "finetunejobs", verb) for verb in ("get", "list", "watch")),
        ("finetune.dev", "finetunejobs/status", "update"),
        ("finetune.dev", "finetunejobs/finalizers", "update"),
        *(("", "pods", verb) for verb in ("get", "list", "watch", "create", "patch", "delete")),
        ("", "events", "create"),
    }


@pytest.mark.parametrize(
    "command",
    [
        ("get", "secrets"),
        ("patch", "finetunejob/example", "--type=merge", '--patch={"spec": {"suspend": true}}'),
        ("delete", "finetunejob/example"),
    ],
    ids=["read secrets", "edit a spec", "delete a job"],
)
def test_service_account_is_refused(plane, command):
    plane.apply(JOB, NAMESPACE)

    result = plane.kubectl(f"--as={ACCOUNT}", *command, namespace=NAMESPACE, check=False)

    assert "Forbidden" in result.stderr


def test_jobs_survive_uninstalling_and_installing_again(plane):
    job = plane.apply(JOB, NAMESPACE)

    plane.helm("uninstall", RELEASE, namespace=NAMESPACE)
    left = plane.get("deployments", namespace=NAMESPACE)["items"]
    install(plane)

    assert left == []
    assert plane.get("finetunejob", "example", NAMESPACE)["metadata"]["uid"] == job["metadata"]["uid"]
