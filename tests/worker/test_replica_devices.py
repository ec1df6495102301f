"""Which GPUs a replica takes, on a machine that it shares with the trainer and in a pod of its own."""

from pathlib import Path

import pytest
import torch

from finetune_api.messages import Assignment
from finetune_worker.common.errors import GpuUnavailable
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.distributed.gpu_check import GpuCheck, GpuProblem
from finetune_worker.replica import devices
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from tests.support.trial import Trial


@pytest.fixture
def launch_with(monkeypatch):
    """Gives the launch of a replica beside a trainer with two ranks, on a machine that seems to have these GPUs."""

    def make(gpus, slot=0, single_host=True, **rollouts):
        check = GpuCheck(None, None, None, ("H100",) * gpus, None if gpus else GpuProblem("device", "There is none."))
        monkeypatch.setattr(devices, "check_gpus", lambda: check)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        grpo = {"rewards": [{"name": "none", "source": "def reward(): return 0"}]}
        trial = Trial("unused", "model", "rows.jsonl", method="grpo", grpo=grpo, workers={"nodes": 2})
        assignment = Assignment(order="wait", job_name="job", job_uid="uid", node_rank=slot)
        node_config = NodeConfig(Path(), None, Path(), single_host)
        return Launch(assignment, trial.spec(rollouts={"replicas": 3, **rollouts}), node_config, 0)

    return make


def test_the_built_in_sampler_never_takes_a_gpu_of_the_trainers(launch_with, caplog):
    assert [devices.select_device(launch_with(4, slot)).index for slot in range(3)] == [2, 3, 2]
    assert devices.select_device(launch_with(1, slot=2, single_host=False)) == torch.device("cuda", 0)
    assert devices.select_device(launch_with(2)).type == "cpu"
    assert "rollouts.replicas: 0" in caplog.text


def test_a_pod_that_asks_for_a_gpu_does_not_sample_on_the_cpu(launch_with):
    assert devices.select_device(launch_with(0, single_host=False)).type == "cpu"
    with pytest.raises(GpuUnavailable, match="There is none"):
        devices.select_device(launch_with(0, single_host=False, resources={"limits": {"nvidia.com/gpu": 1}}))


def test_each_vllm_sees_only_gpus_of_its_own(launch_with, monkeypatch):
    vllm = {"engine": "vllm", "tensorParallel": 2}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,6,5,4,3,2")
    visible = [devices.visible_to_vllm(launch_with(6, slot, **vllm))["CUDA_VISIBLE_DEVICES"] for slot in (0, 1)]
    assert visible == ["5,4", "3,2"]
    with pytest.raises(InvalidRollouts, match="at least 8 in all, and this machine has 6"):
        devices.visible_to_vllm(launch_with(6, 2, **vllm))
    assert devices.visible_to_vllm(launch_with(6, 2, single_host=False, **vllm)) == {}
