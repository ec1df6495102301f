import pytest

from tests.support.cluster_job import ClusterJob
from tests.support.waiting import wait_for


@pytest.fixture(scope="session")
def operator(cluster):
    """The operator, installed by Helm and running as a pod under its own service account."""
    cluster.install_operator()


@pytest.fixture
def reinstall(cluster):
    yield cluster.install_operator
    cluster.install_operator("--reset-values")


@pytest.fixture
def make_cluster_job(cluster, operator, tiny_model, chat_file):
    """Makes a job that is yet to be applied, in a namespace of its own, with a tiny model and rows on its claim."""
    jobs = []

    def make(storage_class=None):
        jobs.append(job := ClusterJob(cluster, storage_class))
        job.claim.put(tiny_model(), "base")
        job.claim.put(chat_file, "chats.jsonl")
        return job

    yield make
    for job in jobs:
        cluster.delete_namespace(job.namespace)


@pytest.fixture
def cluster_job(make_cluster_job):
    return make_cluster_job()


@pytest.fixture
def jail(cluster):
    """Lets a test disturb nodes or processes, and restores the nodes for later tests."""
    if not cluster.jail:
        pytest.skip("the nodes and processes of an existing cluster are not ours to disturb")
    yield cluster.jail
    cluster.kubectl("uncordon", *cluster.nodes)
    wait_for(lambda: not any(node["spec"].get("taints") for node in cluster.get("nodes")["items"]), "whole nodes", 120)
