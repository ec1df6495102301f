"""The pytest plugin: the `control_plane` and `cluster` fixtures, their options, and diagnostics on failure."""

import os
import shutil
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NoReturn

import pytest

from tests.support.cluster import install
from tests.support.cluster.client import Cluster
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.diagnostics import describe_namespace
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.handle import Jail
from tests.support.cluster.processes import Servers
from tests.support.cluster.real_cluster import Provisions, RealCluster

_RUNNING_CLUSTERS = pytest.StashKey[dict[str, Cluster]]()  # By fixture name.
_EARLIER_NAMESPACES = pytest.StashKey[set[str]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("cluster", "running the real-node tests on an existing cluster")
    group.addoption("--cluster-kubeconfig", type=Path, metavar="FILE", help="use this file's current context")
    group.addoption("--operator-image", metavar="IMAGE", help="the operator's image, as that cluster names it")
    group.addoption("--worker-image", metavar="IMAGE", help="the worker's image, as that cluster names it")
    group.addoption("--storage-class", metavar="NAME", help="a ReadWriteMany class (default: the cluster's default)")


def pytest_configure(config: pytest.Config) -> None:
    config.stash[_RUNNING_CLUSTERS] = {}
    options = config.option
    if options.cluster_kubeconfig is None:
        if options.operator_image or options.worker_image or options.storage_class:
            raise pytest.UsageError("--operator-image, --worker-image and --storage-class need --cluster-kubeconfig")
    elif not options.cluster_kubeconfig.is_file():
        raise pytest.UsageError(f"--cluster-kubeconfig: there is no file {options.cluster_kubeconfig}")
    elif not (options.operator_image and options.worker_image):
        raise pytest.UsageError("--cluster-kubeconfig needs --operator-image and --worker-image")


@pytest.fixture(scope="session")
def control_plane(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[Cluster]:
    """A real API server with its controllers and scheduler, and no node."""
    with running_control_plane(tmp_path_factory.mktemp("control-plane")) as plane:
        describe_on_failure(pytestconfig, "control_plane", plane)
        yield plane


@pytest.fixture(scope="session")
def cluster(pytestconfig: pytest.Config, tmp_path_factory: pytest.TempPathFactory) -> Iterator[RealCluster]:
    """Two real nodes in a jail, or the cluster given by --cluster-kubeconfig."""
    scratch = tmp_path_factory.mktemp("cluster")
    is_existing = pytestconfig.option.cluster_kubeconfig is not None
    with _existing_cluster(pytestconfig, scratch) if is_existing else jailed_cluster(scratch) as real_cluster:
        describe_on_failure(pytestconfig, "cluster", real_cluster)
        yield real_cluster


def describe_on_failure(config: pytest.Config, fixture: str, running: Cluster) -> None:
    """Have the report of a failed test that uses this fixture show its namespaces."""
    config.stash[_RUNNING_CLUSTERS][fixture] = running


@contextmanager
def running_control_plane(folder: Path) -> Iterator[Cluster]:
    """A further control plane, for tests that cannot share cluster-wide objects."""
    tools = install.kubernetes_tools()
    servers = Servers(folder)
    plane = ControlPlane(tools, servers)
    try:
        plane.start(["--controllers=*,-node-lifecycle-controller"])  # It would evict the pods of fake nodes.
        yield Cluster(plane.kubeconfig, tools, folder)
    finally:
        servers.stop()
        shutil.rmtree(folder / "etcd", ignore_errors=True)  # Large, and pytest would keep it.


@contextmanager
def _existing_cluster(config: pytest.Config, scratch: Path) -> Iterator[RealCluster]:
    options = config.option
    provisions = Provisions(options.operator_image, options.worker_image, options.storage_class)
    kubeconfig = config.invocation_params.dir / options.cluster_kubeconfig
    existing = RealCluster(kubeconfig, install.kubernetes_tools(), scratch, provisions)
    yield existing
    existing.remove_test_objects()


@contextmanager
def jailed_cluster(scratch: Path) -> Iterator[RealCluster]:
    try:
        jail = Jail(scratch)
    except ClusterUnavailableError as error:
        _skip_unless_in_ci(f"the real-node tier cannot start: {error}")
    with closing(jail):
        provisions = Provisions(layout.OPERATOR_IMAGE, layout.WORKER_IMAGE, layout.STORAGE_CLASS, jail)
        yield RealCluster(jail.kubeconfig, install.kubernetes_tools(), scratch, provisions)


def _skip_unless_in_ci(reason: str) -> NoReturn:
    if os.environ.get("CI"):
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    clusters = item.config.stash[_RUNNING_CLUSTERS].values()
    item.stash[_EARLIER_NAMESPACES] = {namespace for running in clusters for namespace in running.namespaces}


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.failed and report.when != "teardown":
        for fixture, running in item.config.stash[_RUNNING_CLUSTERS].items():
            if fixture in getattr(item, "fixturenames", ()):
                for namespace in _namespaces_of(item, running):
                    report.sections.append((f"Namespace {namespace}", describe_namespace(running, namespace)))
    return report


def _namespaces_of(item: pytest.Item, running: Cluster) -> list[str]:
    earlier = item.stash.get(_EARLIER_NAMESPACES, set())
    # A test that made none shares that of a wider fixture, which is most likely the newest.
    namespaces = [name for name in running.namespaces if name not in earlier] or running.namespaces[-1:]
    if isinstance(running, RealCluster) and running.has_operator:
        namespaces.append(running.operator_namespace)
    return namespaces
