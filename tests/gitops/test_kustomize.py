"""What kustomize builds from the examples, on a real API server."""

import json

import pytest
from ruamel.yaml import YAML

from tests.gitops.examples import EXAMPLES, documents
from tests.gitops.situations import in_each_phase, stored
from tests.support.cluster.install import conda_tools
from tests.support.cluster.processes import run
from tests.support.jobs import ROOT, install_crd

pytestmark = pytest.mark.control_plane

OVERLAYS = sorted(folder.name for folder in (EXAMPLES / "kustomize/overlays").iterdir())


def build(folder):
    return run(conda_tools("kustomize", "kustomize==5.8.1") / "bin/kustomize", "build", EXAMPLES / folder).stdout


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_an_overlay_is_accepted_and_applying_it_to_the_running_job_changes_nothing(control_plane, overlay):
    install_crd(control_plane)
    built = build(f"kustomize/overlays/{overlay}")

    def apply():
        # On the server, as Flux and the Argo CD example do.
        applied = control_plane.kubectl("apply", "--server-side", "--filename=-", "--output=json", input=built)
        return {item["kind"]: item for item in json.loads(applied.stdout)["items"]}

    first = apply()
    name, namespace = first["FineTuneJob"]["metadata"]["name"], first["Namespace"]["metadata"]["name"]
    assert first["FineTuneJob"]["spec"]["data"]["train"][0]["format"] == "auto", "a default inside a list"
    status = json.dumps({"status": stored(in_each_phase()["Running"])["status"]})
    control_plane.kubectl(
        "patch", "ftj", name, "--subresource=status", "--type=merge", "-p", status, namespace=namespace
    )
    running = control_plane.get("ftj", name, namespace)

    second = apply()

    assert second["FineTuneJob"]["metadata"]["resourceVersion"] == running["metadata"]["resourceVersion"]
    assert control_plane.kubectl("diff", "--server-side", "--filename=-", input=built).stdout == ""
    control_plane.kubectl("delete", "ftj", name, namespace=namespace)  # Other tests run an operator here.


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_the_job_follows_its_renamed_claim_and_rows(overlay):
    built = {item["kind"]: item for item in YAML(typ="safe").load_all(build(f"kustomize/overlays/{overlay}"))}
    spec, rows = built["FineTuneJob"]["spec"], built["ConfigMap"]
    pod = spec["workers"]["podTemplate"]["spec"]
    assert spec["storage"]["claimName"] == built["PersistentVolumeClaim"]["metadata"]["name"]
    assert pod["volumes"][0]["configMap"]["name"] == rows["metadata"]["name"]
    folder = pod["containers"][0]["volumeMounts"][0]["mountPath"]
    assert [source["path"] for source in spec["data"]["train"]] == [f"{folder}/{file}" for file in rows["data"]]


def test_every_path_that_flux_and_argo_cd_are_given_builds():
    paths = [item["spec"]["path"] for item in YAML(typ="safe").load_all(build("flux"))]
    paths.append(documents("argocd/jobs.yaml")[0]["spec"]["source"]["path"])
    kinds = [{item["kind"] for item in YAML(typ="safe").load_all(build(ROOT / path))} for path in paths]
    assert [kind & {"HelmRelease", "FineTuneJob"} for kind in kinds] == [
        {"FineTuneJob"},
        {"HelmRelease"},
        {"FineTuneJob"},
    ]
