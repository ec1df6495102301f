"""model.fromJob: a job that starts from what another has trained."""

import multiprocessing
import os
import shutil

import pytest

from finetune_api.messages import Assignment
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.run.checksums import verified, with_checksum
from finetune_worker.trainer import rank
from tests.support.cases import first_of_kind, in_matrix
from tests.support.trial import NAME

TRAINING = {"maxSteps": 2, "learningRate": 0.02}


@pytest.fixture(scope="module")
def adapted(make_trial):
    trial = make_trial(training=TRAINING, lora={}, output={"merge": True})
    trial.finish()
    return trial.folder


@pytest.fixture
def child(make_trial):
    trial = make_trial(training=TRAINING)
    trial.settings["model"] = {"fromJob": "sft"}
    return trial


@pytest.fixture
def parent(child, adapted):
    return shutil.copytree(adapted, child.storage / "sft")


def curve_from(make_trial, model):
    trial = make_trial(model, training=TRAINING)
    trial.finish()
    return trial.curve


def prepare_with(environment, launch, connection):
    os.environ.update(environment)
    rank.prepare(launch, connection, None)


def prepare(trial, **assignment):
    """In a process of its own, as an agent has it done before the first attempt."""
    node_config = NodeConfig(trial.storage, trial.storage, trial.storage / "cache", single_host=True)
    launch = Launch(Assignment(order="wait", job_name=NAME, job_uid="uid", **assignment), trial.spec(), node_config, 0)
    forks = multiprocessing.get_context("forkserver")
    messages, sender = forks.Pipe(duplex=False)
    with messages, sender:
        process = forks.Process(target=prepare_with, args=(trial.environment, launch, sender))
        process.start()
        process.join()
    assert process.exitcode == 0


def test_it_starts_from_the_merged_model_beside_it_and_knows_that_by_content(make_trial, child, parent, adapted):
    child.finish()
    assert child.curve == curve_from(make_trial, adapted / "merged")

    child.settings["model"] = {"path": str(adapted / "merged")}
    child.finish()
    child.settings["model"] = {"fromJob": "sft"}
    (parent / "merged/chat_template.jinja").write_text("another")
    assert "the model of the job sft is not the one that it started from" in child.attempt().outcome.message


def test_a_parent_without_lora_gives_its_model_from_the_assigned_folder(make_trial, child, parent):
    whole = make_trial(training=TRAINING)
    whole.finish()
    child.finish(assignment={"parent_folder": str(whole.folder)})
    assert child.curve == curve_from(make_trial, whole.folder / "model")


def edit_result(folder, **fields):
    (folder / "result.json").write_bytes(with_checksum(verified((folder / "result.json").read_bytes()) | fields))


def never_merged(folder):
    edit_result(folder, merged=False)
    shutil.rmtree(folder / "merged")


@pytest.mark.parametrize(
    ("spoil", "reason", "words"),
    [
        first_of_kind(lambda at: (at / "result.json").unlink(), "WaitingForJob", "has not finished", id="running"),
        first_of_kind(never_merged, "InvalidModel", "Create sft again with output.merge: true", id="adapter"),
        first_of_kind(shutil.rmtree, "InvalidModel", "has no run folder", id="absent"),
        in_matrix(lambda at: edit_result(at, merged=False), "WaitingForJob", "not finished writing", id="merging"),
        in_matrix(lambda at: shutil.rmtree(at / "merged"), "InvalidModel", "output.merge: true", id="deleted"),
        in_matrix(lambda at: (at / "run.json").write_text("{"), "InvalidModel", "damaged", id="run.json"),
        in_matrix(lambda at: (at / "result.json").write_text("{"), "InvalidModel", "damaged", id="result.json"),
    ],
)
def test_a_parent_that_has_no_model_to_give_is_explained(child, parent, spoil, reason, words):
    spoil(parent)
    prepare(child)
    outcome = child.attempt().outcome
    assert (outcome.kind, outcome.reason) == ("Waiting" if reason == "WaitingForJob" else "Invalid", reason)
    assert outcome.message.startswith("model.fromJob sft")
    assert words in outcome.message
    assert not child.folder.exists()


def test_a_job_cannot_start_from_itself(child):
    outcome = child.attempt(model={"fromJob": NAME}).outcome
    assert (outcome.reason, "is this job itself" in outcome.message) == ("InvalidModel", True)


@pytest.mark.matrix
@pytest.mark.parametrize("assigned", [True, False], ids=["assigned", "beside"])
def test_a_parent_in_a_bucket_is_fetched_beforehand_and_trained_on(make_trial, child, adapted, bucket, assigned):
    bucket.put(adapted, "default/sft")
    child.environment |= bucket.environment
    assignment = {"parent_folder": f"{bucket.uri}/default/sft"} if assigned else {}
    if not assigned:
        child.settings["storage"] = {"uri": bucket.uri}
    prepare(child, **assignment)
    (fetched,) = (child.storage / "cache").glob("*/model.safetensors")
    assert fetched.read_bytes() == (adapted / "merged/model.safetensors").read_bytes()
    child.finish(assignment=assignment)
    if not assigned:
        bucket.fetch(f"default/{NAME}", child.folder)
    assert child.curve == curve_from(make_trial, adapted / "merged")
