"""An agent trains on rollout pods, which are struck, scaled and suspended while an episode is held in mid-step."""

import signal
from collections import Counter

import pytest

from finetune_operator.manifests import ROLE_LABEL
from tests.support.cluster.jail import layout
from tests.support.cluster_job import counters
from tests.support.command import Command, is_alive
from tests.support.logged_agent import GENERATIONS, AgentLog, agent_spec, process_that_logged, write_tasks
from tests.support.waiting import wait_for

pytestmark = pytest.mark.timeout(900)

# Each step has one row, and so one held episode.
TRAINING = {"maxSteps": 4, "batchSize": 1, "learningRate": 1e-3}
ROLLOUTS = {"replicas": 1, "concurrency": GENERATIONS}


class HeldJob:
    def __init__(self, job, tmp_path):
        self._job = job
        job.claim.put(write_tasks(tmp_path / "tasks.jsonl", 10), "chats.jsonl")
        job.apply(**agent_spec("/storage"), training=TRAINING, rollouts=ROLLOUTS)
        self.log, self._count = AgentLog(job.storage, job.storage / job.name), 0

    def next_held(self):
        def has_not_failed():
            assert (status := self._job.status).get("phase") != "Failed", status

        self._count += 1
        return self.log.wait_until_held(self._count, has_not_failed)

    def release(self, held):
        self._job.claim.execute("touch", f"/storage/released-{held['task']}")


@pytest.mark.real_nodes
def test_no_stored_episode_runs_again_whatever_is_killed_in_mid_step(cluster_job, jail, tmp_path):
    job, agent = cluster_job, HeldJob(cluster_job, tmp_path)
    first = agent.next_held()
    (leader,), (rollout_pod,) = job.members, job.rollout_pods
    job.cluster.kill_leading_operator()
    agent.release(first)

    killed = agent.next_held()
    process_that_logged(killed, jail.processes_of(leader)).kill()

    third = agent.next_held()
    job.signal(rollout_pod, signal.SIGKILL)
    agent.release(third)

    interrupted = agent.next_held()
    status = job.wait_until(reason="Training", rollouts={"replicas": 1, "ready": 1, "restarts": 1})
    assert counters(status) == {"attempt": 1, "preemptions": 0, "failures": 0, "lostSteps": 0}
    job.process(leader, "rank-0").kill()
    agent.release(agent.next_held())

    status = job.wait_until(phase="Succeeded")
    # With no checkpoint, the first three steps were done again, from their stored episodes.
    assert counters(status) == {"attempt": 2, "preemptions": 0, "failures": 1, "lostSteps": 3}
    assert [(line["step"], line["failedEpisodes"]) for line in job.metrics] == [(1, 0), (2, 1), (3, 0), (4, 0)]
    agent.log.assert_none_ran_again()
    stored = agent.log.stored()
    assert len(stored) == 4 * GENERATIONS
    assert Counter(agent.log.runs()) == Counter([*stored, (interrupted["task"], GENERATIONS - 1)])
    assert Counter(agent.log.runs("ended")) == Counter(stored.keys() - {(killed["task"], GENERATIONS - 1)})
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods} == {"Succeeded"}, "both roles to exit", 120, 0.5)


@pytest.mark.real_nodes
@pytest.mark.matrix
def test_rollout_pods_are_scaled_and_suspended_in_mid_step(cluster_job, jail, tmp_path):
    job, agent = cluster_job, HeldJob(cluster_job, tmp_path)
    held = agent.next_held()
    job.patch(rollouts={"replicas": 2})
    job.wait_until(rollouts={"replicas": 2, "ready": 2, "restarts": 0})
    assert sum(ROLE_LABEL in pod["metadata"]["labels"] for pod in job.pods) == 2
    # Only the new pod is left to answer the held episode's second call.
    job.cluster.evict(job.rollout_pods[0], job.namespace)
    agent.release(held)

    held = agent.next_held()
    job.patch(rollouts={"replicas": 1})
    job.wait_until(rollouts={"replicas": 1, "ready": 1, "restarts": 1})
    agent.release(held)

    interrupted = agent.next_held()
    status = job.suspend()
    assert (status["attempt"], status["checkpoint"]["step"]) == (1, 2)
    wait_for(lambda: not job.pods, "the pods of both roles to go", 120, 0.5)
    job.patch(suspend=False)
    for _ in range(2):
        agent.release(agent.next_held())

    assert counters(job.wait_until(phase="Succeeded")) == {
        "attempt": 2,
        "preemptions": 0,
        "failures": 0,
        "lostSteps": 0,
    }
    assert [line["failedEpisodes"] for line in job.metrics] == [0] * 4
    assert Counter(agent.log.runs()) == Counter([*agent.log.stored(), (interrupted["task"], GENERATIONS - 1)])


@pytest.mark.real_nodes
@pytest.mark.matrix
def test_an_image_without_vllm_fails_the_job_and_an_edit_revives_it(cluster_job, jail, tmp_path):
    job = cluster_job
    job.claim.put(write_tasks(tmp_path / "tasks.jsonl", 10), "chats.jsonl")
    rollouts = ROLLOUTS | {"engine": "vllm", "image": job.cluster.worker_image}
    job.apply(**agent_spec("/storage", holds=False), lora={}, training=TRAINING, rollouts=rollouts)
    assert "vLLM cannot be started" in job.wait_until(phase="Failed", reason="InvalidRollouts", timeout=400)["message"]

    stand_in = {"FINETUNE_VLLM_COMMAND": "python -m tests.support.vllm_stand_in", "PYTHONPATH": str(layout.SOURCE)}
    job.patch(rollouts={"env": [{"name": name, "value": value} for name, value in stand_in.items()]})
    status = job.wait_until(phase="Succeeded", timeout=400)
    assert (status["failures"], status["lifecycle"]["revivals"], status["rollouts"]["restarts"]) == (0, 1, 0)
    assert [line["failedEpisodes"] for line in job.metrics] == [0] * 4
    wait_for(lambda: {pod["status"]["phase"] for pod in job.pods} <= {"Succeeded"}, "vLLM's container to end", 120, 0.5)


@pytest.mark.slow
@pytest.mark.matrix
def test_finetune_run_replaces_a_replica_and_takes_its_replicas_with_it(tmp_path, tiny_model):
    rows, training = write_tasks(tmp_path / "tasks.jsonl", 10), TRAINING | {"maxSteps": 2}
    command = Command(tmp_path, tiny_model(), rows, **agent_spec(tmp_path), training=training, rollouts=ROLLOUTS)
    log = AgentLog(tmp_path, command.run_folder)

    def held(count):
        def is_running():
            assert command.process.poll() is None, command.stderr

        return tmp_path / f"released-{log.wait_until_held(count, is_running)['task']}"

    try:
        command.start()
        release = held(1)
        command.processes("replica")[0].kill()
        release.touch()
        release = held(2)
        assert "RolloutPodLost" in command.stderr
        assert "Attempt 2" not in command.stderr
        assert command.processes("replica")
        processes = command.processes()
        command.kill()
        wait_for(lambda: not any(map(is_alive, processes)), "the replica and the workers to go")

        release.touch()
        assert command.start().wait() == 0, command.stderr
    finally:
        command.kill()
    assert [line["failedEpisodes"] for line in command.metrics] == [0, 0]
    log.assert_none_ran_again()
