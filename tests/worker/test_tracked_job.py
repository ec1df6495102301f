"""The trackers as a real job feeds them."""

import signal

import pytest

from tests.support.trackers import QUIET, MlflowServer, tensorboard_curves, wandb_curves
from tests.support.trial import send


@pytest.fixture
def tracked(make_trial):
    def make(**tracking):
        trial = make_trial(data={"evalFraction": 0.2}, evaluation={"everySteps": 4}, tracking=tracking)
        trial.environment |= QUIET
        return trial

    return make


@pytest.mark.matrix
def test_an_interrupted_job_is_one_whole_run_in_each_tracker(tracked, tmp_path):
    (server := MlflowServer(tmp_path)).start()
    try:
        server.wait()
        trial = tracked(tensorboard={}, wandb={}, mlflow={"uri": server.uri})
        trial.sabotage({"on": "training step 3", "do": 0.5}, {"on": "training step 7", "do": "die"})
        assert trial.attempt(1, 2, send(signal.SIGTERM)).outcome.kind == "Stopped"
        assert trial.attempt().outcome.kind == "Failed"
        trial.sabotage()
        assert trial.finish().report.notices == []
        for curves in (server.curves("trial"), tensorboard_curves(trial.folder), wandb_curves(trial.folder)):
            for name in ("loss", "evalLoss"):
                expected = [(line["step"], pytest.approx(line[name])) for line in trial.metrics if name in line]
                assert curves[name] == expected
    finally:
        server.kill()


def test_a_tracker_that_cannot_work_is_one_warning_and_the_job_succeeds(tracked):
    trial = tracked(mlflow={})
    (notice,) = trial.finish().report.notices
    assert (notice.reason, "MLFLOW_TRACKING_URI" in notice.message) == ("TrackerFailed", True)
