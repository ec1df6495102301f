"""What the operator does for continueFrom.job."""

from dataclasses import replace

import pytest

from finetune_api.status import Output, SavedCheckpoint, Status
from finetune_operator.lifecycle.decide import decide
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.lifecycle.observed import ObservedState
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import worker_pod
from tests.controller.builders import World, job

OBSERVED = ObservedState({}, {}, default_image="ours", can_look_up_jobs=True)


def parent(phase="Succeeded", saved=10, root="/storage", name="first", **spec):
    checkpoint = saved and SavedCheckpoint(step=saved, uri=f"{root}/{name}/checkpoints/step-{saved:08}-1")
    output = Output(model=f"{root}/{name}/model") if phase == "Succeeded" else None
    return job(name, **spec).model_copy(update={"status": Status(phase=phase, checkpoint=checkpoint, output=output)})


def decided(of, step=None, also=None, **spec):
    child = job(continueFrom={"job": "first", **({"step": step} if step else {})}, **spec)
    decision = decide(child, replace(OBSERVED, continued_job=of, parent_job=also), World().now)
    created = [action for action in decision.actions if isinstance(action, CreateWorker)]
    return child.model_copy(update={"status": decision.status}), created


@pytest.mark.parametrize(
    ("of", "step"), [(parent("Running"), None), (parent("Running"), 11), (parent("Failed", None), 1)]
)
def test_it_holds_no_pods_until_the_parent_has_the_checkpoint(of, step):
    child, created = decided(of, step)
    assert (child.status.reason, created) == ("WaitingForJob", [])


@pytest.mark.parametrize(
    ("of", "step", "folder"),
    [
        (parent(), None, "/storage/first"),
        (parent("Failed"), None, "/storage/first"),
        (parent("Suspended"), None, "/storage/first"),
        (parent("Running"), 10, "/storage/first"),
        (parent(root="s3://a/default", storage={"claimName": None, "uri": "s3://a"}), None, "s3://a/default/first"),
        (parent(storage={"claimName": "other"}), None, "/continued/first"),
        # The workers look for a deleted job's folder beside their own.
        (None, None, None),
    ],
)
def test_the_workers_are_told_the_parents_folder(of, step, folder):
    _, (created,) = decided(of, step)
    assert created.assignment.continued_folder == folder


@pytest.mark.parametrize(("claim", "mounts"), [("other", ["/parent"]), ("third", ["/parent", "/continued"])])
def test_each_claim_of_two_parents_is_mounted_once(claim, mounts):
    base = parent(name="base", storage={"claimName": "other"})
    child, (created,) = decided(
        parent(storage={"claimName": claim}), also=base, model={"path": None, "fromJob": "base"}
    )
    container = worker_pod(child, created, Platform())["spec"]["containers"][0]
    assert [
        each["mountPath"] for each in container["volumeMounts"] if each["name"] in ("parent", "continued")
    ] == mounts
    assert created.assignment.continued_folder == f"{mounts[-1]}/first"
