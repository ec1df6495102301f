"""Flux's health expressions, evaluated by the API server's CEL as the rules of a kind made for that."""

import json
import re
from typing import get_args

import pytest

from finetune_api.status import Phase
from tests.gitops.examples import documents
from tests.gitops.situations import in_each_phase, stored
from tests.support.jobs import wait_until_served

pytestmark = pytest.mark.control_plane

# In the order in which Flux tries them. If none holds, it goes on waiting.
VERDICTS = ("inProgress", "failed", "current")


def object_of(**properties):
    return {"type": "object", "properties": properties}


@pytest.fixture(scope="module")
def verdict(control_plane):
    (expressions,) = documents("flux/jobs.yaml")[0]["spec"]["healthCheckExprs"]
    job = object_of(
        metadata=object_of(generation={"type": "integer"}),
        status=object_of(observedGeneration={"type": "integer"}, phase={"type": "string"}),
    )
    # The macros bind the two names that Flux provides. A rule is broken when its expression holds.
    rule = "![self.metadata].all(metadata, [self.status].all(status, {}))"
    job["x-kubernetes-validations"] = [
        {"rule": rule.format(expressions[name]), "message": f"holds: {name}"} for name in VERDICTS
    ]
    version = {"name": "v1", "served": True, "storage": True, "schema": {"openAPIV3Schema": object_of(job=job)}}
    names = {"kind": "Probe", "plural": "probes"}
    control_plane.apply(
        {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "probes.example.com"},
            "spec": {"group": "example.com", "scope": "Cluster", "names": names, "versions": [version]},
        }
    )
    wait_until_served(control_plane, "probes.example.com")

    def of(job):
        probe = {"apiVersion": "example.com/v1", "kind": "Probe", "metadata": {"name": "probe"}, "job": job}
        create = ("create", "--dry-run=server", "--validate=false", "--filename=-")
        result = control_plane.kubectl(*create, input=json.dumps(probe), check=False)
        holding = re.findall(r"holds: (\w+)", result.stderr)
        assert holding or result.returncode == 0, result.stderr
        return min(holding, key=VERDICTS.index, default="inProgress")

    yield of
    control_plane.kubectl("delete", "crd", "probes.example.com", "--wait=false")


def test_flux_waits_only_for_a_job_that_is_on_its_way(verdict):
    worlds = in_each_phase()
    assert {phase: verdict(stored(worlds[phase])) for phase in get_args(Phase)} == {
        "Pending": "inProgress",
        "Starting": "inProgress",
        "Running": "current",
        "Recovering": "inProgress",
        "Suspended": "current",
        "Succeeded": "current",
        "Failed": "failed",
    }


def test_a_corrected_job_is_not_judged_by_its_earlier_failure(verdict):
    assert verdict(stored(in_each_phase()["Failed"], unseen_edits=1)) == "inProgress"
