import pytest

from tests.support.cluster_job import ClusterJob


@pytest.fixture(scope="session")
def operator(cluster):
    """Installed by Helm, and running as a pod under its own service account."""
    cluster.install_operator()


@pytest.fixture
def cluster_job(cluster, operator, tiny_model, chat_file):
    """A job that is yet to be applied, in a namespace of its own, with a tiny model and rows on its claim."""
    job = ClusterJob(cluster)
    job.claim.put(tiny_model(), "base")
    job.claim.put(chat_file, "chats.jsonl")
    yield job
    cluster.delete_namespace(job.namespace)
