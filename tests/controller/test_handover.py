"""With failurePolicy.handoverSeconds, an evicted pod trains on for only as long as that helps."""

from datetime import timedelta

import pytest

from finetune_api.messages import RunReport
from tests.controller.builders import UNSCHEDULABLE, World


@pytest.fixture
def world():
    world = World.training(failurePolicy={"handoverSeconds": 30})
    world.change(1, deletion_timestamp=world.now + timedelta(seconds=120))
    world.report(1, terminating=True)
    return world


def test_the_attempt_drains_once_the_replacement_is_ready(world):
    assert (world.orders, len(world.workers)) == (["run", "run"], 3)
    world.come_up()
    assert world.orders[0] == "drain"
    world.end("Stopped", "Stopped")
    assert (world.counts, world.status.attempt) == ({"preemptions": 1, "failures": 0}, 2)
    assert world.names == ["job-abcdef-0-1", "job-abcdef-1-2"]


@pytest.mark.parametrize(
    ("change", "order"),
    [
        (lambda world: world.change_replica(1, blocker=UNSCHEDULABLE), "drain"),
        (lambda world: world.edit(suspend=True), "drain"),
        (lambda world: world.report(0, terminating=True), "drain"),
        (lambda world: world.report(0, run=RunReport(stage="Loading")), "drain"),
        (lambda world: world.end(None, "Stopped"), "drain"),
        (lambda world: world.remove(1), "abort"),
        (lambda world: world.decide(seconds_later=120), "abort"),
    ],
    ids=["no room", "suspended", "a kubelet stops a pod", "not training", "time is up", "pod gone", "grace is over"],
)
def test_anything_else_ends_the_handover(world, change, order):
    change(world)
    assert world.orders[0] == order
