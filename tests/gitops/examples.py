"""Reads the GitOps examples."""

from ruamel.yaml import YAML

from tests.support.jobs import ROOT

EXAMPLES = ROOT / "examples/gitops"


def documents(path):
    return list(YAML(typ="safe").load_all(EXAMPLES / path))
