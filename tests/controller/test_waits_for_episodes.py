"""An attempt that waits for an external agent or for rollout pods says so, and nothing is held against it."""

import pytest

from finetune_api.messages import WAITING_FOR_AGENT, WAITING_FOR_ROLLOUTS, Outcome
from tests.controller.builders import World
from tests.controller.test_rollout_pods import NO_IMAGE, RolloutWorld


def announce(world, **fields):
    world.report(0, run=world.reports[world.names[0]].run.model_copy(update=fields))


def waiting_for(reason):
    world = RolloutWorld.training(nodes=1, replicas=1)
    announce(world, waiting=Outcome(kind="Waiting", reason=reason, message="Nobody is there."))
    return world


def true_conditions(world):
    return [condition.type for condition in world.status.conditions if condition.status == "True"]


def test_a_job_that_waits_for_its_agent_is_ready():
    world = waiting_for(WAITING_FOR_AGENT)
    world.decide(seconds_later=10**5)
    assert (world.status.phase, world.status.reason) == ("Running", WAITING_FOR_AGENT)
    assert world.status.message == world.events[-1].message == "Nobody is there."
    assert (true_conditions(world), world.is_undisturbed) == (["Ready"], True)


def test_a_job_whose_first_episodes_run_does_not_claim_to_be_loading_the_model():
    world = RolloutWorld.training(nodes=1, replicas=1)
    announce(world, stage="Loading", runs_episodes=True)
    assert world.status.message == "The model is loaded, and the first episodes are running."


def test_a_job_that_waits_for_rollout_pods_says_what_holds_them_up():
    world = waiting_for(WAITING_FOR_ROLLOUTS)
    world.lose_pod(0)
    world.change_pod(0, node="node", blocker=NO_IMAGE)
    assert (world.status.reason, world.status.message) == (WAITING_FOR_ROLLOUTS, f"Nobody is there. {NO_IMAGE.message}")
    assert (true_conditions(world), world.is_undisturbed) == (["Reconciling"], True)


@pytest.mark.parametrize("reason", [WAITING_FOR_AGENT, WAITING_FOR_ROLLOUTS])
def test_the_wait_hides_neither_a_suspension_nor_a_crash(reason):
    world = waiting_for(reason)
    world.edit(suspend=True)
    assert world.status.reason == "Suspending"
    world.end("Stopped")
    assert (world.status.phase, world.status.lifecycle.setback, world.workers) == ("Suspended", None, {})

    world = waiting_for(reason)
    world.end("Failed")
    assert world.status.failures == 1


def test_the_episode_port_is_in_the_status_only_while_its_attempt_runs():
    world = World.training()
    announce(world, episode_port=4000)
    reports, world.reports = world.reports, {}
    world.decide()
    assert world.status.episode_port == 4000
    world.reports = reports
    world.remove(0)
    world.end(None, "PeerLost")
    assert world.status.episode_port is None
