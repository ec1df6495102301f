"""Real ranks, each on a mount of its own. This test runs inside the guest."""

import signal
from dataclasses import replace

from finetune_worker.agent.rank_process import warm_up
from finetune_worker.common.launch import Launch
from tests.services import tiny
from tests.support import trial as trials
from tests.support.trial import Trial, send

SETTINGS = {"strategy": {"type": "fsdp"}, "checkpoint": {"everySteps": 2}, "training": {"maxSteps": 10}}


def test_a_run_that_is_stopped_and_killed_and_changes_nodes_equals_the_undisturbed_one(export, tmp_path, monkeypatch):
    warm_up("tests.support.trial_rank")
    undisturbed = Trial(tmp_path, tiny.MODEL, tiny.ROWS, **SETTINGS)
    undisturbed.finish(2)

    mounts = [export.here, export.there]

    def on_its_own_mount(assignment, spec, node_config, local_rank):
        return Launch(assignment, spec, replace(node_config, storage=mounts[assignment.node_rank]), local_rank)

    monkeypatch.setattr(trials, "Launch", on_its_own_mount)
    # The test itself reads and writes on the server, past the mounts' caches.
    trial = Trial(export.on_server, tiny.MODEL, tiny.ROWS, **SETTINGS)
    trial.sabotage({"rank": 1, "on": "training step 6", "do": "die"})
    assert trial.attempt(2).outcome.kind != "Succeeded"
    mounts.reverse()
    trial.sabotage({"on": r"training step \d+", "do": 0.2})
    stopped = trial.attempt(2, 6, send(signal.SIGTERM)).report
    assert stopped.resumption.step >= 2
    mounts.reverse()
    report = trial.finish(2).report

    assert (report.resumption.step, report.warning, report.notices) == (stopped.progress.step, None, [])
    assert trial.curve == undisturbed.curve
    assert len({(run.folder / "model/model.safetensors").read_bytes() for run in (trial, undisturbed)}) == 1
    assert not list(trial.folder.rglob(".*"))
