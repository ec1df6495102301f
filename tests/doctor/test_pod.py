"""The doctor's example pod, examples/doctor/pod.yaml, is admitted and runs."""

import pytest
from ruamel.yaml import YAML

from tests.support.jobs import ROOT
from tests.support.waiting import wait_for


def example():
    return YAML(typ="safe").load(ROOT / "examples/doctor/pod.yaml")


@pytest.mark.control_plane
def test_the_pod_is_admitted_under_the_restricted_policy(control_plane):
    namespace = control_plane.new_namespace()
    control_plane.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    stored = control_plane.apply(example(), namespace)
    assert stored["spec"]["containers"][0]["resources"]["requests"]["nvidia.com/gpu"] == "1"
    control_plane.delete_namespace(namespace)


@pytest.mark.matrix
@pytest.mark.real_nodes
@pytest.mark.timeout(1800)
def test_the_pod_succeeds_on_a_node_and_logs_the_table(cluster):
    pod, namespace = example(), cluster.new_namespace()
    (container,) = pod["spec"]["containers"]
    # These nodes have no GPU, and in their stand-in image the installed scripts cannot find Python.
    container.update(image=cluster.worker_image, resources={}, args=["--time-limit", "1500"])
    container["command"][:1] = "python", "-c", "from finetune_client.cli.main import app; app()"
    name = cluster.apply(pod, namespace)["metadata"]["name"]

    def ending():
        phase = cluster.get("pod", name, namespace)["status"]["phase"]
        return phase if phase in ("Succeeded", "Failed") else None

    phase = wait_for(ending, "the pod to end", timeout=1600, interval=1)
    log = cluster.kubectl("logs", name, namespace=namespace).stdout
    assert phase == "Succeeded", log
    assert "No check failed." in log
    cluster.delete_namespace(namespace)
