"""The commands against a real API server with no operator and no node: what they apply, and how they refuse."""

import json
import socket

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from tests.controller.tenant import claim
from tests.support.cluster.fixtures import running_control_plane
from tests.support.jobs import manifest

pytestmark = pytest.mark.control_plane


@pytest.fixture
def namespace(api_server):
    yield (name := api_server.new_namespace())
    api_server.delete_namespace(name)


@pytest.fixture
def kubeconfig(api_server, namespace, tmp_path, monkeypatch):
    """Returns a function that writes the user's kubeconfig, with these fields of its user and its cluster."""

    def write(user=(), cluster=()):
        config = json.loads(api_server.kubeconfig.read_text())
        config["contexts"][0]["context"]["namespace"] = namespace
        config["users"][0]["user"].update(user)
        config["clusters"][0]["cluster"].update(cluster)
        (tmp_path / "kubeconfig").write_text(json.dumps(config))

    write()
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.chdir(tmp_path)
    job = manifest(lora={}) | {"metadata": {"name": "job", "labels": {"team": "a"}, "annotations": {"why": "b"}}}
    (tmp_path / "alone.yaml").write_text(json.dumps(job))
    (tmp_path / "job.yaml").write_text(f"{json.dumps(job)}\n---\n{json.dumps(claim())}")
    return write


def finetune(*arguments, exit_code=0):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == exit_code, result.output
    return result


def names(*options):
    return [job["metadata"]["name"] for job in json.loads(finetune("list", "-o", "json", *options).stdout)["items"]]


def test_submit_applies_the_file_with_its_labels_and_its_claim_and_then_edits_the_job(
    kubeconfig, api_server, namespace
):
    job = json.loads(finetune("submit", "job.yaml", "-o", "json").stdout)
    assert (job["metadata"]["labels"], job["metadata"]["annotations"]) == ({"team": "a"}, {"why": "b"})
    assert api_server.get("pvc", "runs", namespace)["spec"]["accessModes"] == ["ReadWriteMany"]

    finetune("submit", "alone.yaml", "--set", "lora=null", "--set", "storage=null")

    stored = api_server.get("ftj", "job", namespace)
    assert (stored["metadata"]["uid"], "lora" in stored["spec"]) == (job["metadata"]["uid"], False)
    assert stored["spec"]["storage"] == {"claimName": "runs"}
    assert "No operator has taken up the job yet" in finetune("status", "job").stdout


def test_a_sweep_starts_all_of_its_jobs_or_none_and_a_trained_job_is_not_replaced(kubeconfig, api_server, namespace):
    finetune("submit", "job.yaml", "--name", "try-2")
    patch = ("--subresource=status", "--type=merge", '--patch={"status": {"runId": "a"}}')
    api_server.kubectl("patch", "ftj", "try-2", *patch, namespace=namespace)

    refused = finetune("submit", "job.yaml", "--name", "try", "--sweep", "lora.rank=2,4", exit_code=2)
    assert "The job try-2 has begun training, so its spec.lora is fixed" in refused.stderr
    assert names() == ["try-2"]
    finetune("delete", "try-2")
    finetune("submit", "job.yaml", "--name", "try", "--sweep", "lora.rank=2,4")
    assert names() == ["try-1", "try-2"]


def test_the_namespace_and_the_context_are_chosen_as_in_kubectl(kubeconfig, namespace, tmp_path, monkeypatch):
    finetune("submit", "job.yaml")
    assert (names("-n", "kube-public"), names("--context", "test")) == ([], ["job"])
    assert "There are no jobs" in finetune("-n", "kube-public", "list").stderr

    other = {
        "current-context": "other",
        "contexts": [{"name": "other", "context": {"cluster": "test", "user": "admin", "namespace": "kube-public"}}],
    }
    (tmp_path / "other").write_text(json.dumps(other))
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/other:{tmp_path}/kubeconfig")
    assert (names(), names("-n", namespace)) == ([], ["job"])


def test_the_shell_is_offered_the_names_of_jobs(kubeconfig):
    finetune("submit", "job.yaml")
    assert "_FINETUNE_COMPLETE=complete_bash" in finetune("completion", "bash").stdout
    typed = {"_FINETUNE_COMPLETE": "complete_bash", "COMP_WORDS": "finetune status j", "COMP_CWORD": "2"}

    assert CliRunner().invoke(app, [], env=typed, prog_name="finetune").stdout.split() == ["job"]


@pytest.mark.parametrize(
    ("arguments", "user", "words"),
    [
        (("submit", "alone.yaml"), {}, "There is no claim runs in the namespace"),
        (("submit", "alone.yaml", "-n", "nowhere"), {}, "There is no namespace nowhere: create it"),
        (("status", "other"), {}, "There is no job other"),
        (("list", "--context", "other"), {}, "has no context other: choose one with --context (test)"),
        (("list",), {"as": "someone"}, "someone may not list finetunejobs in the namespace"),
        (("list",), {"token": "stale"}, "does not accept your credentials: log in"),
    ],
    ids=["claim", "namespace", "job", "context", "right", "credentials"],
)
def test_what_is_missing_gets_one_sentence_with_the_cure(kubeconfig, arguments, user, words):
    kubeconfig(user)

    (line,) = finetune(*arguments, exit_code=1).stderr.splitlines()
    assert (words in line, ". " in line) == (True, False), line


def test_no_kubeconfig_and_a_cluster_that_does_not_answer_are_named(kubeconfig, monkeypatch, tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        kubeconfig(cluster={"server": f"https://127.0.0.1:{unused.getsockname()[1]}"})
        assert "cannot be reached" in finetune("list", exit_code=1).stderr
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "none"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    assert "There is no Kubernetes context" in finetune("list", exit_code=1).stderr


@pytest.mark.matrix
def test_a_cluster_without_the_crd_is_named_to_a_user_without_rights_too(tmp_path, monkeypatch):
    with running_control_plane(tmp_path) as plane:
        config = json.loads(plane.kubeconfig.read_text())
        for user in ({}, {"as": "someone"}):
            config["users"][0]["user"].update(user)
            (tmp_path / "mine").write_text(json.dumps(config))
            monkeypatch.setenv("KUBECONFIG", str(tmp_path / "mine"))
            assert "has no FineTuneJob CRD: ask an administrator" in finetune("status", "job", exit_code=1).stderr
