"""Rollout pods come, go and fail apart from the attempt, whose leader is told which of them are ready."""

from dataclasses import replace

import pytest

from finetune_api.job import QUEUE_LABEL
from finetune_api.messages import Outcome, Report
from finetune_api.status import Cause
from finetune_operator.lifecycle.decision import AssignWorker, CreateWorker, DeleteWorkload
from finetune_operator.lifecycle.roles import rollout_slots
from tests.controller.builders import UNREACHABLE, UNSCHEDULABLE, World

AGENT = {"method": "grpo", "grpo": {"agent": {"entrypoint": "shop:episode"}}}
IN_QUEUE = {"labels": {QUEUE_LABEL: "team"}}
NO_IMAGE = Cause(kind="Waiting", reason="ImagePullBackOff", message="There is no such image.")


class RolloutWorld(World):
    def __init__(self, nodes=2, replicas=2, **spec):
        super().__init__(nodes, **AGENT, **spec | {"rollouts": {"replicas": replicas, **spec.get("rollouts", {})}})

    @property
    def pods(self):
        return [slot.name for slot in rollout_slots(self.status)]

    @property
    def offered(self):
        return [server.name for server in self.workers[self.names[0]].assigned_servers]

    @property
    def is_undisturbed(self):
        return (self.status.attempt, set(self.orders), set(self.counts.values())) == (1, {"run"}, {0})

    def change_pod(self, index, **fields):
        self.workers[self.pods[index]] = replace(self.workers[self.pods[index]], **fields)
        self.decide()

    def report_from_pod(self, index, **fields):
        self.reports[self.pods[index]] = Report(**fields)
        self.decide()

    def crash(self, index):
        self.change_pod(index, state="exited", exit_code=1, exit_description="exited with code 1")

    def lose_pod(self, index):
        del self.workers[self.pods[index]]
        self.decide()


def test_only_the_leader_gets_the_ready_pods_and_gets_them_again_when_they_change():
    world = RolloutWorld()
    world.come_up(0, 1, "r0")
    assert world.offered == world.pods[:1]
    assert world.workers[world.names[1]].assigned_servers is None
    assert (world.status.rollouts.replicas, world.status.rollouts.ready) == (2, 1)
    assert world.status.rollouts.message.startswith(f"Rollout pod {world.pods[1]} is starting")

    world.workers[world.pods[1]] = replace(world.workers[world.pods[1]], state="running", address="fd00::1")
    world.report_from_pod(1, prepared=True, sampler_port=81)
    (action,) = world.decision.actions
    assert (action.name, action.assignment.order, action.assignment.attempt) == (world.names[0], "run", 1)
    assert [server.address for server in action.assignment.rollout_servers] == ["worker:8000", "[fd00::1]:81"]
    assert not world.decide().actions


def test_an_attempt_waits_until_a_rollout_pod_has_a_node_but_not_until_it_is_ready():
    world = RolloutWorld()
    world.change_pod(0, blocker=UNSCHEDULABLE)
    world.come_up(0, 1)
    assert (world.status.attempt, world.status.phase, world.status.reason) == (0, "Pending", "Unschedulable")
    world.change_pod(1, node="node-r1")
    assert (world.status.attempt, world.offered) == (1, [])


def test_an_operator_that_has_just_started_offers_the_same_pods():
    world = RolloutWorld.training()
    before, world.reports = world.status, {}
    assert (world.decide().actions, world.status) == ([], before)


def test_a_pod_that_went_while_the_operator_was_down_gets_a_new_name():
    world = RolloutWorld.training()
    gone, kept = world.pods
    world.reports = {}
    world.lose_pod(0)
    assert (gone in world.workers, world.offered) == (False, [kept])


@pytest.mark.parametrize(
    "loss",
    [
        lambda world: world.lose_pod(0),
        lambda world: world.crash(0),
        lambda world: world.change_pod(0, deletion_timestamp=world.now),
        lambda world: world.change_pod(0, node_not_ready=True, blocker=UNREACHABLE),
        lambda world: world.report_from_pod(0, prepared=True, sampler_port=1, terminating=True),
        lambda world: world.report_from_pod(0, outcome=Outcome(kind="Failed", reason="Hung")),
        lambda world: world.silences.update({world.pods[0]: 600}) or world.decide(),
    ],
    ids=["gone", "crashed", "deleted", "node lost", "terminating", "failed", "silent"],
)
def test_a_lost_pod_is_replaced_and_the_attempt_goes_on(loss):
    world = RolloutWorld.training()
    lost, kept = world.pods
    loss(world)
    assert [action.name for action in world.actions(CreateWorker)] == [world.pods[0]] != [lost]
    assert world.offered == [kept]
    assert f"Rollout pod {lost}" in world.status.message
    world.come_up()
    assert (world.offered, world.is_undisturbed, world.status.reason) == (world.pods, True, "Training")
    assert world.status.rollouts.to_dict() == {"replicas": 2, "ready": 2, "restarts": 1}
    assert [event.reason for event in world.events].count("RolloutPodLost") == 1


def test_an_unreachable_pod_is_withdrawn_only_if_the_operators_own_network_works():
    world = RolloutWorld.training()
    world.change_pod(0, blocker=UNREACHABLE)
    assert world.offered == world.pods
    world.silences[world.pods[0]] = 10
    world.decide()
    assert (world.offered, world.status.rollouts.reason) == (world.pods[1:], "AgentUnreachable")


def crash_repeatedly(world, times):
    """Returns the seconds for which each crashed pod was kept."""
    delays = []
    for _ in range(times):
        world.come_up()
        crashed = world.pods[0]
        world.crash(0)
        delays.append((world.decision.requeue_at - world.now).total_seconds() if crashed in world.workers else 0)
        world.decide(seconds_later=delays[-1])
        assert crashed not in world.workers
    return delays


def test_a_pod_that_keeps_crashing_backs_off_and_then_fails_the_job_which_an_edit_revives():
    world = RolloutWorld.training(nodes=1, replicas=1)
    assert crash_repeatedly(world, 3) == [0, 2, 4]
    world.come_up()
    last = world.pods[0]
    world.crash(0)
    assert world.orders == ["drain"]
    world.train(from_step=0, to_step=6, saved=6)
    world.end("Stopped")
    assert (world.status.phase, world.status.reason, world.status.failures) == ("Failed", "WorkerExited", 0)
    assert world.status.message.startswith(f"Rollout pod {last} exited with code 1. That is failure 4 in a row")
    assert last in world.workers

    world.edit(failurePolicy={"maxFailures": 4})
    world.come_up()
    assert (world.status.attempt, world.offered) == (2, world.pods)
    assert [action.assignment.revivals for action in world.actions(AssignWorker)] == [1]


def test_a_pod_that_keeps_crashing_does_not_fail_a_job_that_others_serve():
    world = RolloutWorld.training()
    assert crash_repeatedly(world, 5) == [0, 2, 4, 8, 16]
    assert (world.is_undisturbed, world.status.rollouts.reason) == (True, "WorkerExited")
    assert [action.excluded_nodes for action in world.actions(CreateWorker)] == [("node-r0",)]


def test_preemptions_never_fail_the_job():
    world = RolloutWorld.training(replicas=1, failurePolicy={"maxFailures": 0})
    for _ in range(10):
        world.lose_pod(0)
        world.decide(seconds_later=60)
        world.come_up()
    assert (world.is_undisturbed, world.status.rollouts.restarts) == (True, 10)


REFUSAL = Outcome(kind="Invalid", reason="InvalidModel", message="vLLM cannot load it.")


def test_an_invalid_outcome_fails_the_job_by_its_reason_and_frees_every_pod():
    world = RolloutWorld.training()
    world.report_from_pod(1, outcome=REFUSAL)
    world.end("Stopped", "Stopped")
    assert (world.status.phase, world.status.reason) == ("Failed", "InvalidModel")
    assert world.status.message.endswith(REFUSAL.message)
    assert [pod.assigned[0] for pod in world.workers.values()] == ["exit"] * 4


def test_an_edit_during_the_last_save_averts_the_failure():
    world = RolloutWorld.training()
    world.report_from_pod(1, outcome=REFUSAL)
    world.edit(rollouts={"image": "newer"})
    world.end("Stopped", "Stopped")
    world.come_up()
    assert (world.status.attempt, world.offered, world.status.lifecycle.revivals) == (2, world.pods, 0)


def test_a_pod_that_waits_says_why_and_is_kept():
    world = RolloutWorld.training()
    before = world.pods
    world.report_from_pod(0, outcome=Outcome(kind="Waiting", reason="HubUnavailable", message="The Hub is away."))
    assert (world.pods, world.offered) == (before, before[1:])
    assert world.status.rollouts.message == world.events[-1].message == f"Rollout pod {before[0]}: The Hub is away."


def test_a_prepared_pod_that_waits_stays_on_offer_since_only_a_call_ends_its_wait():
    world = RolloutWorld.training()
    waiting = Outcome(kind="Waiting", reason="StorageUnavailable")
    world.report_from_pod(0, prepared=True, sampler_port=8000, outcome=waiting)
    assert world.offered == world.pods


@pytest.mark.parametrize("reported", [True, False])
def test_a_pod_whose_sampler_has_exited_gets_a_moment_to_say_why(reported):
    world = RolloutWorld.training()
    world.change_pod(0, sampler_exit=Cause(kind="Failure", reason="SamplerExited", message=""), finished_at=world.now)
    assert world.status.rollouts.restarts == 0
    if reported:
        world.report_from_pod(0, outcome=REFUSAL)
    else:
        world.decide(seconds_later=(world.decision.requeue_at - world.now).total_seconds())
    assert world.status.rollouts.reason == ("InvalidModel" if reported else "SamplerExited")


def test_scaling_and_new_pod_settings_leave_the_attempt_alone():
    world = RolloutWorld.training()
    first = world.pods
    world.edit(rollouts={"replicas": 3})
    assert [(action.assignment.node_rank, action.assignment.order) for action in world.actions(CreateWorker)] == [
        (2, "wait")
    ]
    world.come_up()
    assert world.offered == [*first, world.pods[2]]
    world.edit(rollouts={"replicas": 1})
    assert (world.offered, len(world.workers)) == (first[:1], 3)
    world.edit(rollouts={"env": [{"name": "TOKEN", "value": "secret"}]})
    assert (world.offered, first[0] in world.workers) == ([], False)
    assert not any("secret" in action.assignment.to_json() for action in world.actions(CreateWorker | AssignWorker))
    world.come_up()
    assert (world.offered, world.is_undisturbed, world.status.rollouts.restarts) == (world.pods, True, 0)


@pytest.mark.parametrize(("before", "after"), [(0, 1), (1, 0)])
def test_gaining_or_losing_all_rollout_pods_regroups_on_the_same_workers(before, after):
    world = RolloutWorld.training(replicas=before)
    workers = world.names
    world.edit(rollouts={"replicas": after})
    assert (world.orders, len(world.pods)) == (["drain", "drain"], before)
    world.end("Stopped", "Stopped")
    world.come_up()
    assert (world.status.attempt, world.names, len(world.workers)) == (2, workers, 2 + after)


def test_an_edit_of_what_is_trained_replaces_the_rollout_pods():
    world = RolloutWorld(nodes=1)
    world.come_up()
    before = set(world.pods)
    world.edit(model={"path": "other"})
    world.end("Stopped")
    assert (before & set(world.workers), len(world.workers)) == (set(), 3)


def test_rollout_pods_outlive_an_attempt():
    world = RolloutWorld.training()
    before = world.pods
    world.end("Failed", "PeerLost")
    assert (world.status.attempt, world.offered) == (2, before)


@pytest.mark.parametrize("edit", [{"suspend": True}, {"activeDeadlineSeconds": 1}], ids=str)
def test_rollout_pods_serve_until_the_attempt_has_saved_and_are_then_freed(edit):
    world = RolloutWorld.training()
    world.edit(**edit)
    assert (world.orders, len(world.offered)) == (["drain", "drain"], 2)
    world.end("Stopped", "Stopped")
    assert {pod.assigned[0] for pod in world.workers.values()} <= {"exit"}
    assert (world.status.rollouts.replicas, world.status.rollouts.ready) == (0, 0)


def test_the_gpus_of_rollout_pods_are_charged_but_give_no_ranks():
    world = RolloutWorld(replicas=1)
    world.change_pod(0, gpus={"nvidia.com/gpu": 4}, scheduled_at=world.now)
    world.come_up()
    world.decide(seconds_later=100)
    assert (world.status.usage.gpu_seconds, world.status.world_size) == (400, 2)


@pytest.mark.parametrize("scheduled", [(0, 1), ("r0",)], ids=["workers", "rollout pod"])
def test_a_job_that_holds_nodes_for_only_one_role_releases_them(scheduled):
    world = RolloutWorld(replicas=1)
    world.workers = {name: replace(pod, blocker=UNSCHEDULABLE) for name, pod in world.workers.items()}
    world.come_up(*scheduled)
    world.decide(seconds_later=300)
    assert world.workers == {}
    assert f"only {len(scheduled)} of the 3 pods had a node" in world.status.message


def test_an_attempt_saves_and_releases_its_nodes_only_when_no_rollout_pod_has_room():
    world = RolloutWorld.training()
    for index, orders in ((0, "run"), (1, "drain")):
        world.lose_pod(index)
        world.change_pod(index, blocker=UNSCHEDULABLE)
        world.decide(seconds_later=300)
        assert set(world.orders) == {orders}
    world.end("Stopped", "Stopped")
    assert (world.workers, world.status.reason, set(world.counts.values())) == ({}, "TooFewNodes", {0})


@pytest.mark.parametrize("queue", [{}, IN_QUEUE], ids=["plain", "queued"])
def test_a_corrected_image_of_vllm_reaches_only_the_pod_that_it_holds_up(queue):
    world = RolloutWorld(rollouts={"engine": "vllm"}, **queue)
    world.come_up(0, 1, "r0")
    world.change_pod(1, node="node-r1", blocker=NO_IMAGE)
    working, blocked = world.pods
    world.vllm_image = "corrected"
    world.decide()
    world.decide()
    replacement = world.pods[1]
    world.change_pod(1, blocker=NO_IMAGE)
    assert (world.pods, blocked in world.workers, world.is_undisturbed) == ([working, replacement], False, True)


def test_under_kueue_scaling_queues_a_new_group():
    world = RolloutWorld.training(**IN_QUEUE)
    group, before = world.status.lifecycle.pod_group, set(world.workers)
    world.edit(rollouts={"replicas": 3})
    world.end("Stopped", "Stopped")
    assert world.actions(DeleteWorkload) == [DeleteWorkload(group)]
    assert (before & set(world.workers), len(world.workers)) == (set(), 5)


def test_under_kueue_a_job_queues_again_once_no_rollout_pod_is_left_or_can_be_replaced():
    world = RolloutWorld.training(**IN_QUEUE)
    group = world.status.lifecycle.pod_group
    for index, order in ((0, "run"), (1, "drain")):
        # A pod on a lost node never fails, and so stays in the group.
        world.change_pod(index, deletion_timestamp=world.now)
        world.decide(seconds_later=10)
        assert (set(world.orders), len(world.workers)) == ({order}, 4)
    world.end("Stopped", "Stopped")
    assert world.status.lifecycle.pod_group != group
    assert len(world.actions(CreateWorker)) == 4
