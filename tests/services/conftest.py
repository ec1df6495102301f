import pytest

from tests.support.cluster.fixtures import describe_on_failure, jailed_cluster


@pytest.fixture(scope="module")
def own_cluster(pytestconfig, tmp_path_factory):
    """Two real nodes for one file's tests, which install the chart under the name and namespace that the docs give."""
    with jailed_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        cluster.operator_namespace = "finetune-system"
        describe_on_failure(pytestconfig, "own_cluster", cluster)
        yield cluster
