"""Builds FineTuneJob manifests."""

from pathlib import Path

from finetune_operator.manifests.merge import merge
from tests.support.waiting import wait_for

ROOT = Path(__file__).parents[2]


def manifest(name="job", **spec):
    """A valid job, with the keyword arguments laid over its spec. None removes a field."""
    least = {"model": {"path": "base"}, "data": {"train": [{"path": "chats.jsonl"}]}, "storage": {"claimName": "runs"}}
    return {
        "apiVersion": "finetune.dev/v1alpha1",
        "kind": "FineTuneJob",
        "metadata": {"name": name},
        "spec": merge(least, spec),
    }


def install_crd(cluster):
    cluster.kubectl("apply", "--filename", ROOT / "crds/finetunejob.yaml")
    wait_until_served(cluster, "finetunejobs.finetune.dev")


def wait_until_served(cluster, crd):
    # `kubectl wait` gives up on a definition that has no conditions yet.
    arguments = ("wait", "--for=condition=Established", f"crd/{crd}")
    wait_for(lambda: cluster.kubectl(*arguments, check=False).returncode == 0, f"{crd} to be served")
