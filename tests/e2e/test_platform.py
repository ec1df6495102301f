"""What a platform team does to an installation, and what its tenants do to each other, on real kubelets."""

import copy
import json
import time

import pytest

from tests.e2e.paced import TRAINING, assert_undisturbed, start
from tests.support.cluster.jail.layout import OPERATOR_IMAGE
from tests.support.cluster.real_cluster import OPERATOR_RELEASE
from tests.support.cluster_job import ONE_THREAD, SLOT, counters, offer_one_slot_on_each_node
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_nodes, pytest.mark.timeout(900)]

BRIEF = {**TRAINING, "maxSteps": 3}
CALM = {"attempt": 1, "preemptions": 0, "failures": 0, "lostSteps": 0}


@pytest.mark.matrix
def test_a_job_outlives_an_upgrade_a_killed_leader_and_an_uninstall(cluster_job, jail, reinstall, make_trial):
    job, cluster = cluster_job, cluster_job.cluster
    start(job)
    uids = job.pod_uids
    defaults = {"env": [{"name": "TEAM", "value": "$$(a) b"}], "podTemplate": {"metadata": {"labels": {"new": "yes"}}}}
    reinstall("--set=worker.image.tag=not-there", f"--set-json=worker.defaults={json.dumps(defaults)}")
    step = job.status["progress"]["step"]
    wait_for(lambda: job.status["progress"]["step"] > step, "the new operator to report progress", interval=1)
    assert (job.pod_uids, counters(job.status)) == (uids, CALM)

    leader, (kept, evicted) = cluster.leading_operator, job.members
    (process,) = jail.processes_of(leader)
    # The leader is frozen, since a killed one would restart under the same name and take its lease back.
    process.suspend()
    stopped_at = time.monotonic()
    cluster.evict(evicted, job.namespace)
    wait_for(lambda: job.status["preemptions"], "the other replica to act", interval=0.5)
    assert (cluster.leading_operator not in (None, leader), time.monotonic() - stopped_at < 20) == (True, True)
    process.kill()
    job.wait_until(phase="Running", attempt=2)
    replacement = cluster.get("pod", job.members[1], job.namespace)
    assert replacement["spec"]["containers"][0]["image"] == cluster.worker_image
    assert defaults["env"][0] in replacement["spec"]["containers"][0]["env"]
    assert (replacement["metadata"]["labels"]["new"], job.members[0]) == ("yes", kept)

    cluster.helm("uninstall", OPERATOR_RELEASE, "--wait", namespace=cluster.operator_namespace)
    steps = len(job.metrics)
    wait_for(lambda: len(job.metrics) > steps + 3, "training to go on", interval=1)
    reinstall()
    assert counters(assert_undisturbed(job, make_trial)) == {**CALM, "attempt": 2, "preemptions": 1}


@pytest.mark.matrix
def test_two_jobs_that_each_hold_half_of_the_cluster_both_finish(make_cluster_job, jail, reinstall):
    jobs = [make_cluster_job(), make_cluster_job()]
    cluster = jobs[0].cluster
    reinstall("--set=gangSeconds=20")
    offer_one_slot_on_each_node(cluster)
    for job in jobs:
        # One pod each gets through, and takes one of the two nodes.
        job.kubectl("create", "quota", "half", f"--hard=requests.{SLOT}=1")
        job.kubectl("wait", "quota/half", "--for=jsonpath={.status.hard}", "--timeout=60s")
    for job in jobs:
        job.apply(training=BRIEF, workers={"nodes": 2, "resources": {"limits": {SLOT: 1}}})
    for job in jobs:
        wait_for(lambda job=job: any(pod["spec"].get("nodeName") for pod in job.pods), "a pod to get its node")
    for job in jobs:
        job.kubectl("delete", "quota", "half")
    assert [counters(job.wait_until(400, phase="Succeeded")) for job in jobs] == [CALM, CALM]
    released = [message for job in jobs for message in job.messages("TooFewNodes")]
    assert f"Insufficient {SLOT}" in released[0]


@pytest.mark.matrix
def test_a_missing_image_or_secret_is_named_and_the_same_pod_starts_once_it_is_there(cluster_job, jail):
    job = cluster_job
    job.apply(training=BRIEF, workers={"image": OPERATOR_IMAGE.replace("stand-in", "not-there")})
    assert "not-there" in job.wait_until(30, phase="Pending", reason="ImagePullBackOff")["message"]

    token = {"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hub", "key": "token"}}}
    mount = {"name": "worker", "volumeMounts": [{"name": "keys", "mountPath": "/keys"}]}
    template = {"spec": {"containers": [mount], "volumes": [{"name": "keys", "secret": {"secretName": "keys"}}]}}
    job.apply(training=BRIEF, workers={"env": [*ONE_THREAD, token], "podTemplate": template})
    assert 'secret "keys" not found' in job.wait_until(30, phase="Pending", reason="FailedMount")["message"]
    job.kubectl("create", "secret", "generic", "keys")
    assert 'secret "hub" not found' in job.wait_until(90, reason="CreateContainerConfigError")["message"]
    job.kubectl("create", "secret", "generic", "hub", "--from-literal=token=unused")
    assert counters(job.wait_until(phase="Succeeded")) == CALM
    assert len(job.pods_ever) == 2


@pytest.mark.matrix
def test_a_secret_in_an_exception_does_not_reach_the_status(cluster_job):
    job = cluster_job
    job.kubectl("create", "secret", "generic", "keys", "--from-literal=MY_TOKEN=sabotage")
    job.sabotage({"on": "training step 1", "do": "raise"})
    job.apply(training=BRIEF, workers={"envFrom": [{"secretRef": {"name": "keys"}}]}, failurePolicy={"maxFailures": 0})
    assert "ArithmeticError: $MY_TOKEN" in job.wait_until(phase="Failed")["message"]
    assert "sabotage" not in str([job.status, job.events])


@pytest.mark.matrix
def test_chained_jobs_that_are_applied_together_run_in_turn(cluster_job):
    parent, child = cluster_job, copy.copy(cluster_job)
    child.name = "child"
    child.apply(training=BRIEF, model={"path": None, "fromJob": "job"})
    assert "There is no job job" in child.wait_until(phase="Pending", reason="WaitingForJob")["message"]
    training = {**BRIEF, "learningRate": 0.01}
    parent.apply(training=training, lora={}, output={"merge": True})
    assert parent.wait_until(phase="Succeeded")["output"]["merged"] == "/storage/job/merged"
    assert counters(child.wait_until(phase="Succeeded")) == CALM
    # Both jobs train on the same rows, so it is the parent's training that has lowered the loss.
    assert child.metrics[0]["loss"] < parent.metrics[0]["loss"] - 0.1
