"""The tutorials' own commands work, and print what their pages show."""

import json
import os

import pytest

from tests.docs.tutorial import WILDCARD, Step, follow, read_steps
from tests.support.cluster import install
from tests.support.cluster.fixtures import describe_on_failure, jailed_cluster
from tests.support.command import FINETUNE
from tests.support.jobs import ROOT
from tests.support.real_model import REAL_MODEL, skip_unless_the_hub_has

pytestmark = pytest.mark.slow

# These are the only blocks that no test here runs. tests/e2e/test_packaging.py covers installing with pip, and
# tests/images covers `make images`.
PIP_INSTALL = "pip install"
BUILD_IMAGES = "make images push-images"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "reader").mkdir()
    return tmp_path / "reader"


@pytest.fixture
def empty_cluster(pytestconfig, tmp_path):
    """A cluster for one test alone, since the tutorial installs the operator and then deletes its CRD."""
    (tmp_path / "cluster").mkdir()
    with jailed_cluster(tmp_path / "cluster") as cluster:
        describe_on_failure(pytestconfig, "empty_cluster", cluster)
        cluster.namespaces += ["finetune-system", "tutorial"]
        yield cluster


def follow_first_model(folder, substitutions, timeout):
    clone = {"CLONE=~/finetune-operator": f"CLONE='{ROOT}'"}
    steps = read_steps("first-model.md", clone | substitutions, not_run=[PIP_INSTALL])
    # The tests' own environment stands in for the one that the page installs.
    follow(steps, folder, os.environ | {"PATH": f"{FINETUNE.parent}:{os.environ['PATH']}"}, timeout)


def test_the_first_tutorial_trains_an_adapter_and_asks_it(folder, tiny_model):
    substitutions = {
        "init tickets.csv": f"init tickets.csv --model '{tiny_model()}'",
        # A tiny random model learns no English in 60 steps.
        "After:    shipping": f"After: {WILDCARD}",
    }

    follow_first_model(folder, substitutions, timeout=400)

    losses = [json.loads(line)["loss"] for line in (folder / "runs/tickets/metrics.jsonl").read_text().splitlines()]
    assert max(losses[-3:]) < min(losses[:3])


@pytest.mark.matrix
@pytest.mark.timeout(1500)
def test_the_first_tutorial_gives_its_answer_with_the_real_model(folder):
    skip_unless_the_hub_has(REAL_MODEL)

    follow_first_model(folder, {}, timeout=1400)


# tests/e2e/test_client.py runs its three commands in `make test`, on the cluster that the other tests have started.
@pytest.mark.matrix
@pytest.mark.real_nodes
def test_the_cluster_tutorial_finishes_a_job_and_leaves_nothing_behind(folder, empty_cluster, tiny_model):
    registry, _, image = empty_cluster.worker_image.rpartition("/")
    substitutions = {
        "REGISTRY=registry.example.com/ml": f"REGISTRY={registry}",
        "TAG=0.1.0": f"TAG={image.partition(':')[2]}",
        "STORAGE_CLASS=nfs": f"STORAGE_CLASS={empty_cluster.storage_class}",
        # The nodes cannot reach the Hub, so a model is uploaded with the data.
        "init examples/tickets.csv": f"init examples/tickets.csv --model '{tiny_model()}'",
    }
    # The page runs in a clone, and the test must not write into the real one.
    for name in ("charts", "examples"):
        (folder / name).symlink_to(ROOT / name)
    environment = {
        "PATH": f"{install.kubernetes_tools() / 'bin'}:{FINETUNE.parent}:{os.defpath}",
        "KUBECONFIG": str(empty_cluster.kubeconfig),
        "HOME": str(folder),
    }

    steps = read_steps("first-cluster-job.md", substitutions, not_run=[BUILD_IMAGES, PIP_INSTALL])

    follow(steps, folder, environment, timeout=400)

    assert json.loads((folder / "runs/tickets-model/adapter_config.json").read_text())["r"] == 16
    left = empty_cluster.kubectl("get", "namespaces,crds,clusterroles,clusterrolebindings", "--output=name").stdout
    assert [name for name in left.split() if "finetune" in name or "tutorial" in name] == []


@pytest.mark.parametrize(
    ("step", "complaint"),
    [(Step("false\necho Rows 12\n"), "exited with 1"), (Step("echo Rows 120\n", shown="Rows 12\n"), "should print")],
    ids=["a command fails", "an output differs"],
)
def test_a_page_that_has_gone_stale_is_noticed(folder, step, complaint):
    with pytest.raises(AssertionError, match=complaint):
        follow([Step("echo first\n", shown="first\n"), step], folder, os.environ, timeout=60)
