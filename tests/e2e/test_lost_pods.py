"""Pods and nodes are taken from jobs on real kubelets, with and without warning."""

import signal

import pytest

from tests.e2e.paced import PACE, TRAINING, assert_undisturbed, start
from tests.support.cluster.pods import restricted_pod
from tests.support.cluster_job import JOB_LABEL, ONE_TO_A_NODE, SLOT, counters, offer_one_slot_on_each_node
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_nodes, pytest.mark.timeout(900)]


def evict(job, *pods):
    for pod in pods:
        job.cluster.evict(pod, job.namespace)


def drain(job, pod):
    node = job.node_of(pod)
    job.cluster.kubectl("drain", node, f"--pod-selector={JOB_LABEL}", "--delete-emptydir-data")
    assert "unschedulable" in job.wait_until(phase="Recovering", reason="Unschedulable")["message"]
    job.cluster.kubectl("uncordon", node)


def preempt(job):
    job.cluster.apply(
        {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}, "value": 1000}
    )
    pod = restricted_pod("urgent", job.cluster.operator_image, ["true"])
    pod["spec"]["priorityClassName"] = "urgent"
    pod["spec"]["containers"][0]["resources"] = {"limits": {SLOT: 1}}
    job.cluster.apply(pod, job.namespace)


@pytest.mark.matrix
def test_each_way_of_taking_a_pod_is_one_free_preemption(cluster_job, jail, make_trial):
    job = cluster_job
    offer_one_slot_on_each_node(job.cluster)
    start(job, "fsdp", workers={"resources": {"limits": {SLOT: 1}}})
    ways = [
        (lambda leader, other: evict(job, leader), "Evicted", "was evicted", 1),
        (lambda leader, other: evict(job, other), "Evicted", "was evicted", 1),
        (lambda leader, other: evict(job, leader, other), "Evicted", "was evicted", 0),
        (lambda leader, other: drain(job, other), "Evicted", "was evicted", 1),
        (lambda leader, other: preempt(job), "Preempted", "by a pod of higher priority", 1),
    ]
    for count, (take, reason, words, kept) in enumerate(ways, start=1):
        members, said = job.members, job.messages(reason)
        take(*members)
        status = job.wait_until(phase="Running", attempt=count + 1)
        assert counters(status) == {"attempt": count + 1, "preemptions": count, "failures": 0, "lostSteps": 0}
        assert len(set(members) & set(job.members)) == kept
        (message,) = set(job.messages(reason)) - set(said)
        assert words in message
    assert len(job.pods_ever) == 8
    assert_undisturbed(job, make_trial, "fsdp")


@pytest.mark.matrix
def test_with_a_handover_an_evicted_pod_trains_on_unless_its_replacement_needs_its_node(cluster_job, jail, make_trial):
    job, policy = cluster_job, {"handoverSeconds": 300, "gracePeriodSeconds": 600}
    # The test would time out if either handover ran for as long as it may.
    start(job, "fsdp", failurePolicy=policy, checkpoint={"keep": 1000})
    evict(job, job.members[1])
    resumed = job.wait_until(phase="Running", attempt=2)["resumedFromStep"]
    first, last = (
        int(name.split("-")[1]) for name in job.claim.execute("ls", "/storage/job/checkpoints").stdout.split()
    )
    assert first < last == resumed

    job.cluster.kubectl("cordon", *job.cluster.nodes)
    evict(job, job.members[0])
    job.wait_until(phase="Recovering", reason="Unschedulable")
    job.cluster.kubectl("uncordon", *job.cluster.nodes)
    job.wait_until(phase="Running", attempt=3)
    status = assert_undisturbed(job, make_trial, "fsdp")
    assert counters(status) == {"attempt": 3, "preemptions": 2, "failures": 0, "lostSteps": 0}


@pytest.mark.matrix
def test_a_pod_deleted_by_force_or_while_it_starts_is_replaced_for_free(cluster_job, make_trial):
    job = cluster_job
    start(job)
    leader, other = job.members
    job.kubectl("delete", "pod", leader, "--force", "--grace-period=0")

    def starting():
        running = [pod["metadata"]["name"] for pod in job.pods if pod["status"]["phase"] == "Running"]
        return next((name for name in running if name not in (leader, other)), None)

    job.kubectl("delete", "pod", wait_for(starting, "the replacement to start"), "--force", "--grace-period=0")
    status = job.wait_until(phase="Running", attempt=2)
    assert counters(status) == {"attempt": 2, "preemptions": 1, "failures": 0, "lostSteps": 0}
    assert job.messages("Preempted") == [f"Worker {leader} was deleted."]
    assert (len(job.pods_ever), other in job.members) == (4, True)
    assert_undisturbed(job, make_trial)


def test_an_elastic_job_outlives_a_lost_node_without_losing_a_step_and_grows_back(cluster_job, jail, make_trial):
    job = cluster_job
    start(job, workers={"minNodes": 1, "settleSeconds": 5, "podTemplate": {"spec": ONE_TO_A_NODE}})
    attempt, (leader, survivor) = job.status["attempt"], job.members
    node = job.node_of(leader)
    job.cluster.move_operator_off(node)
    with job.cluster.nodes[node].disconnected():
        status = job.wait_until(phase="Running", worldSize=1)
        assert status["message"].startswith("Training with ddp on 1 of 2 nodes")
        assert job.members == [survivor]
    assert job.messages("NodeLost") == [f"Worker {leader} lost its node: {node} is down or cut off."]

    job.wait_until(phase="Running", worldSize=2)
    status = assert_undisturbed(job, make_trial, resized=True)
    assert counters(status) == {"attempt": attempt + 2, "preemptions": 1, "failures": 0, "lostSteps": 0}


@pytest.mark.matrix
def test_an_elastic_job_starts_with_its_minimum_and_goes_on_at_once_after_an_eviction(cluster_job, jail, make_trial):
    job = cluster_job
    job.cluster.kubectl("cordon", "node-2")
    job.sabotage(PACE)
    job.apply(training=TRAINING, workers={"nodes": 2, "minNodes": 1, "podTemplate": {"spec": ONE_TO_A_NODE}})
    assert "is not scheduled" in job.wait_until(phase="Running", worldSize=1)["message"]
    job.cluster.kubectl("uncordon", "node-2")
    job.wait_until(phase="Running", worldSize=2)
    evict(job, job.members[0])
    job.wait_until(phase="Running", worldSize=1, attempt=3)
    job.wait_until(phase="Running", worldSize=2)
    status = assert_undisturbed(job, make_trial, resized=True)
    assert counters(status) == {"attempt": 4, "preemptions": 1, "failures": 0, "lostSteps": 0}


@pytest.mark.matrix
def test_a_cut_off_node_that_trains_on_commits_and_deletes_nothing_once_replaced(cluster_job, jail, make_trial):
    job = cluster_job
    start(job, nodes=1, checkpoint={"everySteps": 1, "keep": 1000})
    (stale,) = job.members
    node = job.node_of(stale)
    job.cluster.move_operator_off(node)
    with job.cluster.nodes[node].disconnected():
        cut_at = job.status["progress"]["step"]
        assert job.wait_until(phase="Running", attempt=2)["resumedFromStep"] > cut_at + 10
        wait_for(lambda: "rank-0" not in {each.name() for each in jail.processes_of(stale)}, "the stale rank to stop")
    wait_for(lambda: len(job.pods) == 1, "the stale pod to go", 120)

    status = assert_undisturbed(job, make_trial, nodes=1)
    assert (status["attempt"], status["preemptions"], status["failures"]) == (2, 1, 0)
    assert status["lostSteps"] <= 1
    listed = job.claim.execute("sh", "-c", "ls /storage/job/checkpoints/*/manifest.json").stdout.split()
    saves = [tuple(map(int, path.split("/")[-2].split("-")[1:])) for path in listed]
    resumed = status["resumedFromStep"]
    assert saves == [(step, 1 if step <= resumed else 2) for step in range(1, status["checkpoint"]["step"] + 1)]


@pytest.mark.matrix
def test_a_frozen_rank_on_another_node_is_named(cluster_job, jail, make_trial):
    job = cluster_job
    start(job, failurePolicy={"hangTimeoutSeconds": 10})
    members = job.members
    job.process(members[1], "rank-1").send_signal(signal.SIGSTOP)
    job.wait_until(phase="Running", attempt=2)
    (message,) = job.messages("Hang")
    assert message.startswith("Rank 1 made no progress for 10 s while training step")
    assert f"Its process is frozen. Its worker is {members[1]} on node-" in message
    assert job.members == members
    status = assert_undisturbed(job, make_trial)
    assert counters(status) == {"attempt": 2, "preemptions": 0, "failures": 1, "lostSteps": 0}


@pytest.mark.matrix
def test_a_pod_that_freezes_while_its_peer_waits_for_it_is_replaced_and_leaves_its_log(cluster_job, jail, make_trial):
    job = cluster_job
    # Rank 1 waits, with no progress of its own to show, while rank 0 tokenises the data.
    job.sabotage({"on": "writing data/.*.arrow", "do": "block"})
    job.apply(
        training=TRAINING, workers={"nodes": 2}, failurePolicy={"hangTimeoutSeconds": 20, "gracePeriodSeconds": 1}
    )
    log = "/storage/job/logs/writer-000001-attempt-000001-rank-00000-part-000000.log"
    wait_for(lambda: job.claim.execute("cat", log, check=False).stdout, "rank 0's log", 120, 0.5)
    frozen, peer = job.members
    job.signal(frozen, signal.SIGSTOP)
    job.sabotage(PACE)
    job.wait_until(phase="Running", attempt=2)
    (message,) = job.messages("WorkerLost")
    assert (message.startswith(f"Worker {frozen} on node-"), message.endswith("frozen or cut off.")) == (True, True)
    assert job.members[1] == peer
    wait_for(lambda: len(job.pods) == 2, "the frozen pod to go", 120, 0.5)
    assert f"as rank 0 of 2, on {frozen}." in job.claim.execute("cat", log).stdout
    status = assert_undisturbed(job, make_trial)
    assert counters(status) == {"attempt": 2, "preemptions": 1, "failures": 0, "lostSteps": 0}


@pytest.mark.matrix
def test_a_crash_loop_tries_another_node_fails_with_its_traceback_and_is_revived(cluster_job, make_trial):
    job = cluster_job
    job.sabotage({"rank": 1, "on": "training step 4", "do": "raise"})
    training = {**TRAINING, "maxSteps": 8}
    job.apply(training=training, workers={"nodes": 2})
    status = job.wait_until(phase="Failed", reason="Crashed")
    assert (status["failures"], status["preemptions"], status["checkpoint"]["step"]) == (4, 0, 3)
    assert status["message"].startswith("Rank 1 raised ArithmeticError: sabotage. The traceback is in /storage/job/")
    assert "That is failure 4 in a row" in status["message"]
    assert "ArithmeticError" in job.claim.read_text("job/tracebacks/writer-4-rank-1.txt")

    (avoiding,) = job.messages("AvoidingNode")
    (moved,) = [pod for pod in job.pods if pod["metadata"]["name"] in status["message"]]
    assert f"3 times on {moved['spec']['nodeName']}" not in avoiding
    assert "Traceback (most recent call last)" in job.kubectl("logs", moved["metadata"]["name"]).stdout

    job.sabotage()
    job.patch(failurePolicy={"maxFailures": 4})
    status = job.wait_until(phase="Succeeded")
    assert (status["failures"], status["consecutiveFailures"], status["lostSteps"]) == (4, 0, 0)
    assert_undisturbed(job, make_trial)
