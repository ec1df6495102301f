"""`python -m finetune_operator` against a real API server. There is no node, so its pods stay pending."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from tests.support.jobs import ROOT, install_crd, manifest
from tests.support.waiting import wait_for

pytestmark = pytest.mark.control_plane


@pytest.fixture
def namespace(control_plane):
    install_crd(control_plane)
    name = control_plane.new_namespace()
    control_plane.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
    return name


@contextmanager
def running_operator(cluster):
    environment = os.environ | {"KUBECONFIG": str(cluster.kubeconfig), "FINETUNE_WORKER_IMAGE": "worker:first"}
    with subprocess.Popen([sys.executable, "-m", "finetune_operator"], env=environment) as process:
        try:
            yield process
        finally:
            process.kill()


def pods_when(cluster, namespace, count):
    def found():
        pods = {pod["metadata"]["name"]: pod for pod in cluster.get("pods", namespace=namespace)["items"]}
        return [pods] if len(pods) == count else None

    return wait_for(found, f"{count} pods")[0]


def status_when(cluster, namespace, name, reason):
    cluster.kubectl(
        "wait", f"ftj/{name}", f"--for=jsonpath={{.status.reason}}={reason}", "--timeout=60s", namespace=namespace
    )
    return cluster.get("ftj", name, namespace)["status"]


def test_the_example_gets_restricted_pods_that_outlive_the_operator_and_go_with_the_job(control_plane, namespace):
    with running_operator(control_plane):
        control_plane.kubectl("apply", "--filename", ROOT / "examples/finetune.yaml", namespace=namespace)
        kept, deleted = pods = pods_when(control_plane, namespace, 2)
        assert pods[kept]["spec"]["containers"][0]["image"] == "worker:first"
        assert status_when(control_plane, namespace, "helpdesk", "Unschedulable")["phase"] == "Pending"

    control_plane.kubectl("delete", "pod", deleted, namespace=namespace)
    with running_operator(control_plane) as operator:
        assert pods_when(control_plane, namespace, 2)[kept]["metadata"]["uid"] == pods[kept]["metadata"]["uid"]
        job = control_plane.get("ftj", "helpdesk", namespace)
        assert (job["metadata"]["generation"], job["metadata"].get("finalizers")) == (1, None)
        control_plane.kubectl("delete", "ftj", "helpdesk", "--cascade=foreground", namespace=namespace)
        assert pods_when(control_plane, namespace, 0) == {}
        operator.terminate()
        assert operator.wait(timeout=30) == 0


def test_a_refused_pod_is_named_and_is_created_once_the_cause_is_gone(control_plane, namespace):
    with running_operator(control_plane):
        control_plane.apply(manifest(workers={"podTemplate": {"spec": {"serviceAccountName": "trainer"}}}), namespace)
        assert '"trainer" not found' in status_when(control_plane, namespace, "job", "PodRefused")["message"]
        control_plane.kubectl("create", "serviceaccount", "trainer", namespace=namespace)
        assert status_when(control_plane, namespace, "job", "ClaimMissing")["failures"] == 0
