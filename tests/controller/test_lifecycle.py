from datetime import timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from finetune_api.messages import RunReport
from finetune_api.status import Cause
from finetune_operator.lifecycle.failure_policy import PREEMPTIONS_BEFORE_BACKOFF
from tests.controller.builders import World

ONE_PREEMPTION, ONE_FAILURE = {"preemptions": 1, "failures": 0}, {"preemptions": 0, "failures": 1}
FREE = {"preemptions": 0, "failures": 0}


def true_conditions(world):
    return {condition.type for condition in world.status.conditions if condition.status == "True"}


def test_an_attempt_starts_when_every_worker_has_the_model():
    world = World(workers={"processesPerNode": 4})
    assert (world.status.phase, world.status.attempt, true_conditions(world)) == ("Pending", 0, {"Reconciling"})
    assert list(world.workers) == ["job-abcdef-0-1", "job-abcdef-1-1"]
    world.come_up()
    assert (world.status.phase, world.status.attempt, world.status.world_size) == ("Starting", 1, 8)
    assignments = [action.assignment for action in world.decision.actions]
    assert [(a.order, a.node_rank, a.leader) for a in assignments] == [("run", n, "worker:1234") for n in (0, 1)]
    world.train(0, 1)
    assert (world.status.phase, world.status.run_id, true_conditions(world)) == ("Running", "run", {"Ready"})


def test_a_job_that_has_not_changed_causes_no_write_even_in_an_operator_that_has_just_started():
    world = World.training()
    before = world.status
    for reports in (world.reports, {}):
        world.reports = reports
        decision = world.decide(seconds_later=60)
        assert (decision.status, decision.actions, decision.events) == (before, [], [])


def test_an_eviction_drains_and_replaces_only_that_pod():
    world = World.training()
    survivor, evicted = world.names
    world.change(1, deletion_timestamp=world.now + timedelta(seconds=120))
    assert (world.status.phase, world.workers[survivor].assigned) == ("Recovering", ("drain", 1))
    assert world.status.lifecycle.roster == [survivor, "job-abcdef-1-2"]

    world.end("Stopped", "Stopped")
    world.come_up()
    assert (world.counts, world.status.attempt) == (ONE_PREEMPTION, 2)
    assert evicted not in world.names
    world.train(5, 6, reached=5)
    assert (world.status.phase, world.status.resumed_from_step, world.status.lost_steps) == ("Running", 5, 0)


def test_peers_that_fail_before_the_lost_pod_is_noticed_are_not_blamed():
    world = World.training(nodes=3)
    world.end("PeerLost", "Failed", None)
    assert (world.counts, world.orders) == (FREE, ["abort"] * 3)
    world.remove(2)
    assert world.counts == ONE_PREEMPTION


def test_a_member_that_stays_unresponsive_past_the_deadline_is_replaced():
    world = World.training()
    unresponsive = world.names[1]
    world.end("PeerLost", None)
    world.decide((world.decision.requeue_at - world.now).total_seconds())
    assert (world.counts, world.status.reason) == (ONE_PREEMPTION, "WorkerLost")
    assert unresponsive not in world.workers


def test_an_unreachable_agent_is_not_a_lost_one():
    world = World.training()
    world.change(1, blocker=Cause(kind="Waiting", reason="AgentUnreachable", message=""))
    world.decide(seconds_later=3600)
    assert (world.counts, world.orders) == (FREE, ["run", "run"])
    assert (world.status.phase, world.status.reason) == ("Running", "AgentUnreachable")


@pytest.mark.parametrize("peer", [None, "Succeeded", "waits"], ids=["alone", "in the export", "with a peer"])
def test_a_worker_that_is_silent_for_the_hang_timeout_is_replaced(peer):
    world = World.training(nodes=2 if peer else 1, failurePolicy={"hangTimeoutSeconds": 60})
    frozen, *others = world.names
    world.end(None, peer if peer == "Succeeded" else None)
    world.silences[frozen] = 59
    assert world.decide().actions == []
    world.silences[frozen] = 60
    world.decide()
    if peer == "waits":
        # The ranks may still be able to save together, and failing that the peer may save alone.
        assert world.orders == ["drain", "drain"]
        world.silences[frozen] = 120
        world.decide()
        assert (world.orders, world.counts) == (["abort", "abort"], FREE)
        world.end(None, "Stopped")
    assert (world.counts, world.status.reason) == (ONE_PREEMPTION, "WorkerLost")
    assert world.status.message == f"Worker {frozen} on node-0 has not answered for 60 s, so it is frozen or cut off."
    world.come_up()
    assert (world.status.attempt, world.names[1:], frozen in world.workers) == (2, others, False)


def test_a_worker_that_freezes_before_any_attempt_is_replaced():
    world = World(failurePolicy={"hangTimeoutSeconds": 5})
    # A node agent that has never answered may merely be slow to start.
    world.silences[world.names[0]] = 299
    assert world.decide().actions == []
    world.silences[world.names[0]] = 300
    world.decide()
    assert (sorted(world.workers), world.counts) == (["job-abcdef-0-2", "job-abcdef-1-1"], FREE)


def test_a_terminating_pod_is_not_waited_for_past_its_grace():
    world = World.training()
    world.change(1, deletion_timestamp=world.now + timedelta(seconds=30))
    world.end("PeerLost", None)
    assert world.decision.requeue_at == world.now + timedelta(seconds=30)
    world.decide(seconds_later=30)
    assert world.counts == ONE_PREEMPTION


def test_a_terminated_agent_is_a_preemption_and_one_that_crashes_a_failure():
    for terminating, counts in ((True, ONE_PREEMPTION), (False, ONE_FAILURE)):
        world = World.training()
        world.report(1, terminating=terminating)
        world.change(1, state="exited")
        world.end("PeerLost", None)
        world.come_up()
        assert (world.counts, world.status.attempt, len(world.workers)) == (counts, 2, 2)


def test_an_agent_that_is_terminated_before_it_can_report_is_replaced_for_free():
    world = World(nodes=1)
    world.change(0, state="exited", exit_code=143)
    assert (world.counts, list(world.workers)) == (FREE, ["job-abcdef-0-2"])


def test_the_first_crash_restarts_at_once_in_the_same_pods_and_later_ones_back_off_until_the_job_fails():
    world = World.training(failurePolicy={"maxFailures": 2})
    names = world.names
    world.end("PeerLost", "Failed")
    assert (world.status.attempt, world.names) == (2, names)
    assert world.status.message == f"Failed on 1. Its worker is {names[1]} on node-1."
    world.end("PeerLost", "Failed")
    assert (world.status.attempt, world.decision.requeue_at) == (2, world.now + timedelta(seconds=2))
    world.decide(seconds_later=2)
    world.end("PeerLost", "Failed")
    assert (world.status.phase, world.status.failures, true_conditions(world)) == ("Failed", 3, {"Failed", "Stalled"})
    assert {worker.assigned[0] for worker in world.workers.values()} == {"exit"}

    world.edit(strategy={"type": "fsdp"})
    world.come_up()
    assert (world.status.attempt, world.status.failures, world.status.consecutive_failures) == (4, 3, 0)
    assert not set(world.workers) & set(names)


def test_only_a_new_checkpoint_clears_the_consecutive_failures_whichever_attempt_saved_it():
    world = World.training()
    world.train(0, 5, saved=3)
    world.end("Failed", "PeerLost")
    world.train(3, 4, saved=3)
    assert world.status.consecutive_failures == 1
    world.end("Failed", "PeerLost")
    world.decide(seconds_later=2)
    world.train(6, 7, saved=6)
    assert (world.status.consecutive_failures, world.status.failures) == (0, 2)


def test_an_eviction_for_the_pods_own_use_is_a_failure_though_the_signal_comes_first():
    world = World.training()
    world.report(1, terminating=True)
    world.end("Stopped", "Stopped")
    world.change(1, state="exited", disruption=Cause(kind="Failure", reason="Evicted", message="Its disk is full."))
    assert (world.counts, world.status.message) == (ONE_FAILURE, "Its disk is full.")


def test_a_pod_that_its_node_turns_away_is_tried_again_after_a_pause_and_for_free():
    world = World(nodes=1)
    for _ in range(10):
        world.decide(seconds_later=30)
        world.change(0, state="exited", disruption=Cause(kind="Waiting", reason="NodeRefused", message=""))
        assert world.decision.actions == []
    assert (world.status.phase, world.status.reason, world.counts) == ("Pending", "NodeRefused", FREE)


def test_an_image_that_cannot_start_fails_the_job_instead_of_being_replaced_for_ever():
    world = World(nodes=1)
    for _ in range(4):
        world.decide(seconds_later=300)
        world.change(0, state="exited", exit_description="exited with code 127")
    assert (world.status.phase, world.status.attempt, len(world.workers)) == ("Failed", 0, 1)
    assert "exited with code 127" in world.status.message


def test_many_preemptions_with_no_checkpoint_back_off_but_never_fail():
    world = World.training(nodes=1)
    for _ in range(PREEMPTIONS_BEFORE_BACKOFF + 1):
        world.come_up()
        world.remove(0)
    assert (world.status.reason, world.status.failures, world.workers) == ("NoProgress", 0, {})
    world.decide(seconds_later=2)
    assert len(world.workers) == 1


def test_storage_that_is_away_is_waited_for():
    world = World.training()
    for _ in range(10):
        world.decide(seconds_later=30)
        world.end("Waiting", "PeerLost")
    assert (world.status.phase, world.status.reason, world.counts) == ("Recovering", "WaitingReason", FREE)
    world.decide(seconds_later=30)
    world.remove(1)
    world.end("PeerLost", None)
    assert (world.status.reason, world.decision.requeue_at) == ("Preempted", None)


def test_invalid_input_fails_at_once_unless_it_was_corrected_meanwhile():
    failed, corrected = World(), World()
    for world in (failed, corrected):
        world.come_up()
        world.end("Invalid", None)
    corrected.edit(model={"path": "right"})
    for world in (failed, corrected):
        world.end(None, "Stopped")
    assert (failed.status.phase, failed.status.message, failed.counts) == ("Failed", "Invalid on 0.", FREE)
    assert (corrected.status.phase, corrected.status.attempt) == ("Starting", 2)


def test_a_step_of_the_old_spec_does_not_fix_the_corrected_one():
    world = World()
    world.come_up()
    world.edit(training={"seed": 1})
    world.train(0, 1)
    assert (world.status.run_id, world.orders) == (None, ["abort", "abort"])


@pytest.mark.parametrize(
    ("edit", "kept", "nodes"),
    [
        ({"strategy": {"type": "fsdp"}}, 2, 2),
        ({"workers": {"processesPerNode": 2}}, 2, 2),
        ({"workers": {"nodes": 3}}, 2, 3),
        ({"workers": {"nodes": 1}}, 1, 1),
        ({"workers": {"resources": {"limits": {"memory": "1Gi"}}}}, 0, 2),
    ],
)
def test_an_edit_saves_first_and_keeps_every_pod_that_still_fits(edit, kept, nodes):
    world = World.training()
    before = set(world.workers)
    world.edit(**edit)
    assert (world.orders, set(world.workers)) == (["drain", "drain"], before)
    world.end("Stopped", "Stopped")
    world.come_up()
    assert (len(before & set(world.workers)), len(world.workers)) == (kept, nodes)
    assert (world.status.attempt, world.counts) == (2, FREE)


def test_suspension_saves_frees_the_pods_and_does_not_count_against_goodput():
    world = World.training()
    world.edit(suspend=True)
    assert (world.status.reason, len(world.workers)) == ("Suspending", 2)
    world.end("Stopped", "Stopped")
    assert (world.status.phase, world.workers, true_conditions(world)) == ("Suspended", {}, set())
    assert world.status.message == "Stopped before step 5 could be saved, so the job will go on from step 0."
    world.decide(seconds_later=1000)
    world.edit(suspend=False)
    world.decide(seconds_later=10)
    world.come_up()
    world.train(5, 10)
    assert (world.status.goodput, world.counts) == (0.5, FREE)


@pytest.mark.parametrize(("reached", "lost"), [(9, 6), (3, 2)], ids=["from the folder", "from the status"])
def test_lost_steps_are_counted_once(reached, lost):
    world = World.training()
    world.end("Failed", "PeerLost")
    for step in (4, 5):
        world.train(3, step, reached=reached)
    assert world.status.lost_steps == lost


def test_a_pod_lost_while_the_leader_exports_costs_nothing_and_succeeded_is_final():
    world = World.training()
    world.report(0, run=RunReport(stage="Exporting"))
    world.end(None, "Succeeded")
    world.remove(1)
    assert world.orders == ["run"]
    world.finish()
    world.edit(workers={"nodes": 3})
    assert (world.status.phase, world.counts, true_conditions(world)) == ("Succeeded", FREE, {"Ready", "Succeeded"})
    assert [worker.assigned[0] for worker in world.workers.values()] == ["exit"]
    assert world.status.observed_generation == 2


FAULTS = {
    "come up": lambda world, index: world.come_up(),
    "time passes": lambda world, index: world.decide(seconds_later=400),
    "resize": lambda world, index: world.edit(workers={"nodes": index + 1}),
    "suspend": lambda world, index: world.edit(suspend=index == 0),
    "delete": lambda world, index: world.remove(index),
    "evict": lambda world, index: world.change(index, deletion_timestamp=world.now + timedelta(seconds=60)),
    "exit": lambda world, index: world.change(index, state="exited"),
    "crash": lambda world, index: world.end(*[None] * index, "Failed"),
    "stop": lambda world, index: world.end(*[None] * index, "Stopped"),
}
NEED_A_WORKER = ("delete", "evict", "exit", "crash", "stop")


@given(st.lists(st.tuples(st.sampled_from(list(FAULTS)), st.integers(0, 2)), max_size=30))
def test_whatever_happens_an_attempt_is_counted_once_and_the_job_finds_its_way_back(faults):
    world = World.training(nodes=3, failurePolicy={"maxFailures": 100})
    for name, index in faults:
        present = (
            index < len(world.names) and world.names[index] in world.workers and world.names[index] in world.reports
        )
        if present or name not in NEED_A_WORKER:
            FAULTS[name](world, index)
        live = [
            worker for worker in world.workers.values() if worker.state != "exited" and not worker.deletion_timestamp
        ]
        assert len(live) <= max(len(world.names), 0)
        assert world.status.preemptions <= world.status.attempt
        settled = world.status
        assert world.decide().status == settled

    world.edit(suspend=False)
    for _ in range(3):
        world.decide(seconds_later=400)
        world.come_up()
    assert world.orders == ["run"] * world.job.spec.workers.nodes
