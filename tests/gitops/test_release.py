"""The workflows, and the chart that a release publishes and the examples install."""

import json
import re

import pytest
from ruamel.yaml import YAML

from tests.gitops.examples import documents
from tests.support.cluster import install
from tests.support.cluster.checkout import CHART, ROOT
from tests.support.cluster.processes import run

pytestmark = pytest.mark.slow

VERSIONS = YAML(typ="safe").load(CHART / "Chart.yaml")


def images_of(chart, values):
    helm = install.kubernetes_tools() / "bin/helm"
    rendered = run(helm, "template", chart, "--values=-", input=json.dumps(values)).stdout
    return set(re.findall(r'"(\S*finetune-(?:operator|worker):\S+)"', rendered))


def test_actionlint_accepts_the_workflows_and_their_scripts():
    programs = install.conda_tools("actionlint", "actionlint==1.7.12", "shellcheck") / "bin"
    workflows = sorted(ROOT.glob(".github/workflows/*.yml"))
    assert workflows
    run(programs / "actionlint", f"-shellcheck={programs}/shellcheck", *workflows, cwd=ROOT)


def test_the_packaged_chart_names_the_images_that_are_pushed(tmp_path):
    make = ("make", "--file=images.mk", "REGISTRY=registry.example.com:5000/ml", "TAG=7")
    run(*make, "chart", f"DIST={tmp_path}", f"HELM={install.kubernetes_tools()}/bin/helm", cwd=ROOT)
    pushed = re.findall(r" push (\S+)", run(*make, "--dry-run", "push-images", cwd=ROOT).stdout)
    assert len(pushed) == 2
    assert images_of(tmp_path / f"finetune-operator-{VERSIONS['version']}.tgz", {}) == set(pushed)


def test_the_examples_ask_for_this_chart_and_their_values_reach_both_images():
    repository, release = (item["spec"] for item in documents("flux/operator/release.yaml"))
    source = documents("argocd/operator.yaml")[0]["spec"]["source"]
    assert repository["ref"]["tag"] == source["targetRevision"] == VERSIONS["version"]
    expected = {f"registry.example.com/ml/finetune-{name}:{VERSIONS['appVersion']}" for name in ("operator", "worker")}
    assert images_of(CHART, release["values"]) == images_of(CHART, source["helm"]["valuesObject"]) == expected
