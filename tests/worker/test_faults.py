"""Real ranks that die, hang or are stopped at the worst moments."""

import multiprocessing.forkserver
import os
import random
import resource
import signal
import threading
import time
from pathlib import Path

import psutil
import pytest

from finetune_worker.agent import ranks
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.folder_store import FolderStore
from tests.support.cases import first_of_kind, in_matrix
from tests.support.models import chats, write_rows
from tests.support.reference import assert_same_run
from tests.support.trial import TWO, send
from tests.support.waiting import wait_for

ENGINES = ("deepspeed", "megatron", "megatron_fsdp")
pytestmark = [pytest.mark.gpu, pytest.mark.preload(*(f"finetune_worker.strategies.{name}" for name in ENGINES))]

DDP, FSDP = {"type": "ddp"}, {"type": "fsdp"}
OTHER_ENGINES = [
    in_matrix({"type": "deepspeed", "deepspeed": {"stage": 2}}, id="zero-2"),
    in_matrix({"type": "deepspeed", "deepspeed": {"stage": 3}}, id="zero-3"),
    in_matrix({"type": "megatron", "parallelism": {"tensor": 2}}, id="megatron-tensor"),
    in_matrix({"type": "megatron", "parallelism": {"pipeline": 2}}, id="megatron-pipeline"),
    in_matrix({"type": "megatron-fsdp"}, id="megatron-fsdp"),
]
ENDLESS = {"maxSteps": 10**6}


@pytest.fixture(scope="module")
def undisturbed(make_trial):
    runs = {}

    def get(nodes, **spec):
        if (key := repr((nodes, spec))) not in runs:
            runs[key] = make_trial(**spec)
            runs[key].finish(nodes)
        return runs[key]

    return get


def die(rank, on):
    return {"rank": rank, "on": on, "do": "die"}


def survive(trial, nodes, *faults):
    """One attempt for each fault, and then one that finishes. Returns the step that the last resumed from."""
    for fault in faults:
        trial.sabotage(fault)
        assert trial.attempt(nodes).outcome.message.startswith(f"Rank {fault['rank']} was killed by SIGKILL"), fault
    trial.sabotage()
    report = trial.finish(nodes).report
    assert report.warning is None
    return report.resumption.step


@pytest.mark.parametrize(
    ("nodes", "fault", "saved"),
    [
        first_of_kind(3, die(0, "training step 6"), 5, id="leader"),
        in_matrix(2, die(1, "training step 6"), 5, id="follower"),
        in_matrix(2, die(0, "writing .*-00000008-1/manifest.json"), 8, id="leader-in-the-last-commit"),
        in_matrix(2, die(1, "writing .*-00000008-1/rank-00001.safetensors"), 8, id="follower-in-the-last-save"),
    ],
)
def test_under_ddp_a_survivor_saves_the_last_finished_step(make_trial, undisturbed, nodes, fault, saved):
    trial = make_trial(strategy=DDP)
    assert survive(trial, nodes, fault) == saved
    assert trial.log.count(f"has saved step {saved} alone") == 1
    assert_same_run(trial, undisturbed(nodes, strategy=DDP))


def test_a_survivor_that_is_stuck_in_a_collective_saves_when_it_is_told_to_abort(make_trial, undisturbed):
    trial = make_trial(strategy=DDP)
    trial.sabotage({"rank": 0, "on": "training step 4", "do": "block"})

    def abort_the_follower(pids):
        # Its peer neither answers nor closes its connections, as on a node that is cut off.
        os.kill(pids[0], signal.SIGSTOP)
        trial.ranks.abort(after=1)

    ended = trial.attempt(2, 3, abort_the_follower, failurePolicy={"hangTimeoutSeconds": 8})
    assert (ended.outcome.kind, ended.report.checkpoint.step) == ("Stopped", 3)
    assert survive(trial, 2) == 3
    assert_same_run(trial, undisturbed(2, strategy=DDP))


def test_a_survivor_of_a_group_that_has_been_replaced_writes_and_deletes_nothing(make_trial):
    trial = make_trial(strategy=DDP, checkpoint={"everySteps": 2, "keep": 1})
    trial.sabotage({"rank": 0, "on": "training step 4", "do": "block"})
    before = set()

    def replace_and_kill(pids):
        Fence.claim(FolderStore(trial.folder), "another job", 1)
        before.update(trial.folder.rglob("*"))
        os.kill(pids[0], signal.SIGKILL)

    trial.attempt(2, lambda report: report.checkpoint and report.progress.step == 3, replace_and_kill)
    assert set(trial.folder.rglob("*")) == before
    assert "The last step was not saved. Another job" in trial.log


def test_kills_in_start_up_a_save_the_recovery_and_the_export_change_nothing(make_trial, undisturbed):
    trial = make_trial(strategy=FSDP, checkpoint={"everySteps": 2})
    faults = [
        die(1, "waiting for the other ranks to join"),
        die(0, "writing data/.*.arrow"),
        die(1, "writing .*-00000004-./rank-00001.safetensors"),
        die(1, "loading a checkpoint"),
        die(0, "writing metrics.jsonl"),
        die(0, "writing .*-00000006-./manifest.json"),
        die(0, "writing model/model.safetensors"),
        die(0, "writing result.json"),
    ]
    assert survive(trial, 2, *faults) == 8
    assert [path.name[:13] for path in trial.checkpoints] == ["step-00000006", "step-00000008"]
    assert not list(trial.folder.rglob("*.draft"))
    assert_same_run(trial, undisturbed(2, strategy=FSDP))


def test_checkpoints_that_have_all_lost_their_manifests_are_not_a_fresh_start(make_trial):
    trial = make_trial()
    trial.run_until(2)
    for checkpoint in trial.checkpoints:
        (checkpoint / "manifest.json").unlink()
    assert trial.attempt().outcome.reason == "CheckpointsDamaged"
    assert len(trial.checkpoints) == 2


@pytest.mark.parametrize("strategy", [in_matrix(DDP, id="ddp"), first_of_kind(FSDP, id="fsdp"), *OTHER_ENGINES])
def test_a_stop_in_a_long_step_abandons_it_and_saves_the_step_before(make_trial, undisturbed, tmp_path, strategy):
    rows = write_rows(tmp_path / "rows.jsonl", chats(40))
    spec = {"training": {"maxSteps": 3, "batchSize": 40}, "strategy": {**strategy, "microBatchTokens": 1}}
    trial, reference = (make_trial(None, rows, **spec) for _ in range(2))
    # With no grace, any step is too long. Only rank 1 hears of it, in step 2 of 20 passes or more.
    ended = trial.attempt(2, 1, send(signal.SIGTERM, rank=1), failurePolicy={"gracePeriodSeconds": 0})
    assert (ended.outcome.kind, ended.report.checkpoint.step, len(trial.metrics)) == ("Stopped", 1, 1)
    assert "Step 2 would take too long, so it is abandoned." in trial.log
    assert survive(trial, 2) == 1
    reference.finish(2)
    assert_same_run(trial, reference)


@pytest.mark.parametrize("strategy", [first_of_kind(DDP, id="ddp"), in_matrix(FSDP, id="fsdp"), *OTHER_ENGINES])
def test_wherever_in_a_step_it_is_abandoned_all_ranks_save_the_same_one(make_trial, undisturbed, strategy):
    spec = {"training": {"maxSteps": 60}, "strategy": strategy, "checkpoint": {"everySteps": 3}}
    trial, draw, saved = make_trial(**spec), random.Random(0), 0
    for _ in range(4):
        stop = send(signal.SIGTERM, rank=draw.randrange(2))

        def soon(pids, stop=stop):
            threading.Timer(draw.uniform(0, 0.02), stop, [pids]).start()

        ended = trial.attempt(2, saved + 1, soon, failurePolicy={"gracePeriodSeconds": 0})
        saved = ended.report.checkpoint.step
        assert (ended.outcome.kind, len(trial.metrics)) == ("Stopped", saved)
    survive(trial, 2)
    assert_same_run(trial, undisturbed(2, **spec))


@pytest.mark.parametrize(
    ("strategy", "how"),
    [
        first_of_kind(DDP, "frozen", id="ddp-frozen"),
        first_of_kind(FSDP, "blocked", id="fsdp-blocked"),
        in_matrix(DDP, "blocked", id="ddp-blocked"),
        in_matrix({"type": "deepspeed"}, "blocked", id="deepspeed-blocked"),
    ],
)
def test_a_hang_names_the_rank_that_the_others_wait_for(make_trial, strategy, how):
    trial = make_trial(strategy=strategy, training=ENDLESS, failurePolicy={"hangTimeoutSeconds": 5})
    # It is the last to be heard from, so silence alone would accuse the others.
    faults = [{"on": "training step 3", "do": 0.5}, {"on": "training step 3", "do": "block"}]
    trial.sabotage(*({**fault, "rank": 1} for fault in faults[: 1 if how == "frozen" else 2]))
    ended = trial.attempt(3, 2, send(signal.SIGSTOP, rank=1) if how == "frozen" else None)
    assert (ended.outcome.kind, ended.outcome.reason) == ("Failed", "Hang")
    assert ended.outcome.message.startswith("Rank 1 made no progress for 5 s while training step")
    assert ("Its process is frozen." in ended.outcome.message) == (how == "frozen")
    assert (ended.report.checkpoint and ended.report.checkpoint.step) == (2 if strategy == DDP else None)


def test_a_rank_that_freezes_while_it_waits_for_anothers_rewards_is_a_hang(make_trial, tmp_path):
    # Rank 0 scores the first rollouts. It freezes its peer once that has begun to wait, and then waits for it too.
    source = f"""
import os, pathlib, signal, time
def reward():
    pid = pathlib.Path({str(tmp_path / "peer")!r})
    if os.environ["RANK"] == "0":
        while not pid.exists():
            time.sleep(0.01)
        os.kill(int(pid.read_text()), signal.SIGSTOP)
    return 1
"""
    rows = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Say a word."}])
    grpo = {"generations": 2, "maxNewTokens": 2, "rewards": [{"name": "a", "source": source}]}
    settings = {"method": "grpo", "grpo": grpo, "data": {"train": [{"path": str(rows)}]}, "training": {"batchSize": 1}}
    trial = make_trial(strategy=DDP, failurePolicy={"hangTimeoutSeconds": 5}, **settings)

    def name_the_peer_once_it_waits(pids):
        peer = trial.ranks._ranks[1]

        def name_it():
            wait_for(lambda: peer.activity is None, "rank 1 to wait")
            (draft := tmp_path / "draft").write_text(str(pids[1]))
            draft.rename(tmp_path / "peer")

        threading.Thread(target=name_it).start()

    ended = trial.attempt(2, lambda report: report.resumption, name_the_peer_once_it_waits)
    assert (ended.outcome.reason, ended.outcome.straggler.rank) == ("Hang", 1)
    assert "Its process is frozen." in ended.outcome.message


@pytest.mark.matrix
@pytest.mark.parametrize("when", ["before the fork", "in training"])
def test_a_frozen_fork_server_ends_the_attempt_and_is_replaced(make_trial, monkeypatch, when):
    trial = make_trial(failurePolicy={"hangTimeoutSeconds": 5})
    trial.run_until(1)
    monkeypatch.setattr(ranks, "_DYING_SECONDS", 1)

    def freeze(*_):
        next(each for each in psutil.Process().children() if each.name() == "rank-factory").suspend()

    if when == "in training":
        assert trial.attempt(1, 2, freeze).outcome.reason == "Hang"
    else:
        freeze()
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "_LOADING_SECONDS", 1)
            assert "its fork server died or stood still" in trial.attempt().outcome.message
    # The server would die with the thread that starts it, and a trial's threads last for one attempt.
    multiprocessing.forkserver.ensure_running()
    trial.finish()


@pytest.mark.matrix
def test_in_a_handover_the_ranks_save_at_once_and_train_on_until_its_time_is_up(make_trial):
    # The handover gets half of the grace period, which is less than the job asks for.
    policy = {"handoverSeconds": 1000, "gracePeriodSeconds": 20}
    trial, saved = make_trial(strategy=FSDP, training=ENDLESS, failurePolicy=policy), []
    trial.sabotage({"on": r"training step \d+", "do": 0.2})

    def follow(report):
        if report.checkpoint and not saved:
            saved.append(report.checkpoint.step)

    ended = trial.attempt(2, 1, lambda pids: trial.ranks.hand_over(), on_report=follow)
    assert (ended.outcome.kind, len(trial.checkpoints)) == ("Stopped", 2)
    assert saved[0] < ended.report.checkpoint.step == len(trial.metrics)


def test_a_machine_that_is_paused_as_a_whole_has_not_hung(make_trial):
    def pause(pids):
        for pid in pids:
            os.kill(pid, signal.SIGSTOP)
        # This blocks the node agent's loop. Its length is the test's input, and is above the timeout.
        time.sleep(6)
        threading.Timer(0.3, lambda: [os.kill(pid, signal.SIGCONT) for pid in pids]).start()

    trial = make_trial(failurePolicy={"hangTimeoutSeconds": 5})
    trial.sabotage({"on": "training step 3", "do": 0.5})
    assert trial.attempt(1, 1, pause).outcome.kind == "Succeeded"


def test_the_root_causes_traceback_is_kept_in_the_run_folder(make_trial):
    trial = make_trial()
    trial.sabotage({"rank": TWO - 1, "on": "training step 3", "do": "raise"})
    cause, _, place = trial.attempt(TWO).outcome.message.partition(" The traceback is in ")
    assert cause == f"Rank {TWO - 1} raised ArithmeticError: sabotage."
    assert list((trial.folder / "tracebacks").iterdir()) == [Path(place[:-1])]
    assert "in _step" in Path(place[:-1]).read_text()


def test_storage_that_takes_no_more_is_a_named_wait_that_costs_no_step(make_trial, undisturbed):
    trial, waits = make_trial(strategy=FSDP, checkpoint={"everySteps": 4}), []
    trial.sabotage({"on": "training step 2", "do": 0.3})

    def limit_files_to(size):
        for pid in trial.ranks.pids:
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    def follow(report):
        if report.waiting and not waits:
            waits.append(report.waiting)
            limit_files_to(resource.RLIM_INFINITY)

    ended = trial.attempt(2, 1, lambda pids: limit_files_to(50_000), on_report=follow)
    assert (ended.outcome.kind, ended.report.waiting) == ("Succeeded", None)
    assert "safetensors cannot be used: File too large" in waits[0].message
    assert [path.name for path in trial.checkpoints] == ["step-00000004-1", "step-00000008-1"]
    assert_same_run(trial, undisturbed(2, strategy=FSDP))
