"""A tenant's script is the agent of a job on real kubelets, through a port-forward."""

import json
import shutil
from collections import Counter

import pytest

from tests.support.cluster_job import ONE_THREAD
from tests.support.external_agent import GRPO, AgentScript, checked_episodes
from tests.support.jobs import manifest
from tests.support.tenant import Tenant
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_nodes, pytest.mark.matrix, pytest.mark.timeout(1500)]


def test_a_script_on_a_laptop_trains_a_job_through_its_leaders_eviction(cluster_job, tmp_path, tiny_model):
    job, user = cluster_job, Tenant(cluster_job.cluster, cluster_job.namespace, tmp_path / "laptop")
    script = AgentScript(user.folder)
    shutil.copytree(tiny_model(), user.folder / "tiny")
    what = {"model": {"path": "tiny"}, "data": {"train": [{"path": "tasks.jsonl"}]}, "method": "grpo", "grpo": GRPO}
    how = {"storage": {"claimName": job.claim.name}, "workers": {"env": ONE_THREAD}}
    document = manifest(**what, **how, lora={}, training={"maxSteps": 3, "batchSize": 2})
    (user.folder / "job.yaml").write_text(json.dumps(document))
    script.hold(1, 2)

    user.finetune("submit", "job.yaml")
    job.wait_until(reason="WaitingForAgent", timeout=600)
    with script.running(env=user.environment):
        lost_with_script = script.wait_until_held(1)
        wait_for(lambda: job.status["reason"] != "WaitingForAgent", "the end of the wait", 240, 0.5)
    assert f"Client('{job.namespace}').get('job')" in job.wait_until(reason="WaitingForAgent")["message"]
    script.release(1)
    with script.running(env=user.environment) as process:
        lost_with_leader = script.wait_until_held(2)
        job.cluster.evict(job.members[0], job.namespace)
        job.wait_until(attempt=2, preemptions=1, timeout=600)
        script.release(2)
        assert process.wait(600) == 0

    shown = (user.finetune("episodes", "job", "--step", step, "-o", "json").stdout for step in "123")
    stored = [episode for text in shown for episode in checked_episodes(json.loads(text))]
    assert len(set(stored)) == 12
    assert Counter(script.episodes("began")) == Counter([*stored, lost_with_script, lost_with_leader])
    # The base is no longer where it was uploaded from, so it has to be downloaded too.
    shutil.rmtree(user.folder / "tiny")
    chat = user.finetune("chat", "job", "--base", "--max-tokens", "4", input="Hello\n").stdout
    assert [line for line in chat.splitlines() if line[:1].isalpha()] == ["job:", "base:"]
