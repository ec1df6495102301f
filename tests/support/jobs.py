"""Builds FineTuneJob manifests."""

from pathlib import Path

from finetune_operator.manifests.merge import merge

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
    cluster.kubectl("wait", "--for=condition=Established", "crd/finetunejobs.finetune.dev")
