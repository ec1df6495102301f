"""Real ranks with their run folder, model and data in a real S3 server."""

import random
import signal
import threading

import pytest

from tests.support.reference import assert_same_run
from tests.support.trial import NAME, send

TRAINING = {"maxSteps": 16}


@pytest.fixture(scope="module")
def undisturbed(make_trial):
    trial = make_trial(training=TRAINING)
    trial.finish(2)
    return trial


@pytest.fixture
def trial(make_trial, bucket, gateway, tiny_model, chat_file):
    bucket.put(tiny_model(), "base")
    bucket.put(chat_file, "chats.jsonl")
    paths = (f"{bucket.uri}/base", f"{bucket.uri}/chats.jsonl")
    trial = make_trial(*paths, training=TRAINING, storage={"uri": bucket.uri}, checkpoint={"everySteps": 4})
    trial.environment |= gateway.environment
    trial.fetch = lambda: bucket.fetch(f"default/{NAME}", trial.folder)
    return trial


def test_stopped_killed_and_refused_at_random_it_equals_the_undisturbed_run(trial, bucket, gateway, undisturbed):
    draw = random.Random(0)
    gateway.fault = lambda method, path: draw.choice([503, "no answer"]) if draw.random() < 0.05 else None
    stopped = trial.attempt(2, 2, send(signal.SIGTERM)).report
    trial.fetch()
    assert len(trial.metrics) == stopped.checkpoint.step == stopped.progress.step

    trial.sabotage({"rank": 0, "on": "training step 15", "do": "die"})
    trial.attempt(2)
    trial.sabotage()
    report = trial.finish(2).report
    assert (report.resumption.step, report.warning) == (14, None)
    assert report.output.model == f"{bucket.uri}/default/{NAME}/model"
    trial.fetch()
    assert [path.name for path in trial.checkpoints] == ["step-00000014-2", "step-00000016-3"]
    assert_same_run(trial, undisturbed)


@pytest.mark.matrix
def test_a_server_that_is_away_is_a_named_wait_that_costs_no_step(trial, bucket, undisturbed):
    trial.environment |= bucket.environment
    named, waits = threading.Event(), []

    def outage():
        with bucket.server.down():
            named.wait(60)

    def follow(report):
        waits.append(report.waiting)
        if report.waiting:
            named.set()

    trial.sabotage({"on": r"training step \d+", "do": 0.05})
    away = threading.Thread(target=outage)
    ended = trial.attempt(2, 1, lambda pids: away.start(), on_report=follow)
    away.join()
    assert ended.outcome.kind == "Succeeded", ended.outcome
    wait = next(filter(None, waits))
    assert (wait.reason, waits[-1]) == ("StorageUnavailable", None)
    assert wait.message.startswith(bucket.uri)
    trial.fetch()
    assert_same_run(trial, undisturbed)


@pytest.mark.matrix
def test_a_503_is_never_taken_for_damage(trial, gateway, undisturbed):
    saved = trial.attempt(2, 5, send(signal.SIGTERM)).report.checkpoint.step
    gateway.fault = lambda method, path: 503 if f"step-{saved:08}" in path and "rank-00001" in path else None
    ended = trial.attempt(2, failurePolicy={"hangTimeoutSeconds": 8})
    assert (ended.outcome.kind, ended.outcome.reason) == ("Waiting", "StorageUnavailable")
    assert "HTTP 503" in ended.outcome.message

    gateway.fault = lambda method, path: None
    report = trial.finish(2).report
    assert (report.resumption.step, report.warning) == (saved, None)
    trial.fetch()
    assert_same_run(trial, undisturbed)


def test_inputs_that_are_not_in_the_bucket_are_named(trial, bucket):
    outcome = trial.attempt(model={"path": f"{bucket.uri}/bsae"}).outcome
    assert (outcome.reason, f"no such folder (looked for {bucket.uri}/bsae)" in outcome.message) == (
        "InvalidModel",
        True,
    )
    outcome = trial.attempt(data={"train": [{"path": f"{bucket.uri}/chat.jsonl"}]}).outcome
    assert (outcome.reason, "there is no such file" in outcome.message) == ("InvalidData", True)
