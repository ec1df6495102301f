"""examples/chain on real kubelets, with a tiny model."""

import copy
import math

import pytest
from ruamel.yaml import YAML

from finetune_operator.manifests.merge import merge
from tests.support.cluster_job import ONE_THREAD, counters
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.real_nodes, pytest.mark.matrix]


def test_the_three_jobs_are_applied_together_and_run_to_the_end(cluster_job):
    local = {"storage": {"claimName": cluster_job.claim.name}, "workers": {"env": ONE_THREAD}}
    jobs = []
    for item in YAML(typ="safe").load_all(cluster_job.cluster.kubectl("kustomize", ROOT / "examples/chain").stdout):
        if item["kind"] == "FineTuneJob":
            tiny = {"model": {"name": None, "path": "base"}} if "name" in item["spec"]["model"] else {}
            item = merge(item, {"spec": local | tiny})
            jobs.append(copy.copy(cluster_job))
            jobs[-1].name = item["metadata"]["name"]
        if item["kind"] != "PersistentVolumeClaim":
            cluster_job.cluster.apply(item, cluster_job.namespace)
    dpo, grpo, sft = sorted(jobs, key=lambda job: job.name)

    for job in (sft, dpo, grpo):
        status = job.wait_until(phase="Succeeded")
        assert counters(status) == {"attempt": 1, "preemptions": 0, "failures": 0, "lostSteps": 0}
    assert dpo.metrics[0]["loss"] == pytest.approx(math.log(2), abs=1e-6)
    assert [list(line["rewards"]) for line in grpo.metrics] == [["maybe"]] * 12
    assert "/storage/chain-dpo/merged" in grpo.claim.read_text("chain-grpo/model/adapter_config.json")
    assert "reward" in grpo.status["progress"]
