"""Real ranks train on the right device, and report which one it is."""

import json

import pytest
import torch

from finetune_worker.common.launch import NodeConfig
from tests.support.engines import on_ranks

H100 = "NVIDIA H100 80GB HBM3"
ONE_STEP = {"maxSteps": 1}


def workers_with_gpus(count, name="nvidia.com/gpu", **workers):
    return {"resources": {"limits": {name: count}}, **workers}


@pytest.fixture
def in_pod(make_trial, monkeypatch):
    """Makes trials whose ranks take their host for a pod."""
    monkeypatch.setattr(
        "tests.support.trial.NodeConfig", lambda *folders, **more: NodeConfig(*folders, **more | {"single_host": False})
    )

    def make(**settings):
        trial = make_trial(training=ONE_STEP, **settings)
        trial.environment["GLOO_SOCKET_IFNAME"] = "lo"
        return trial

    return make


@pytest.mark.parametrize("name", ["nvidia.com/gpu", "amd.com/gpu", "nvidia.com/mig-1g.10gb"])
def test_a_pod_that_asks_for_gpus_does_not_train_on_the_cpu(in_pod, name):
    trial = in_pod(workers=workers_with_gpus(2, name))
    outcome = trial.attempt().outcome
    assert (outcome.kind, outcome.reason) == ("Failed", "GpuUnavailable")
    assert outcome.message.startswith(f"The pod asks for {name}: 2, but torch can use no GPU. The ")
    assert not trial.folder.exists()


def test_a_pod_that_asks_for_none_trains_on_the_cpu_without_a_warning(in_pod):
    report = in_pod(workers=workers_with_gpus(0)).finish().report
    assert (report.device, "TrainingOnCpu" in {notice.reason for notice in report.notices}) == ("cpu", False)


def test_a_result_of_the_first_release_opens_and_names_no_device(make_trial):
    trial = make_trial(training=ONE_STEP)
    trial.finish()
    result = json.loads((trial.folder / "result.json").read_text())
    del result["device"], result["checksum"]
    (trial.folder / "result.json").write_text(json.dumps(result))
    assert trial.finish().report.device is None


@pytest.mark.simulated_cuda
def test_a_pod_with_fewer_gpus_than_it_asks_for_does_not_train(in_pod):
    trial = in_pod(simulated_cuda=True, workers=workers_with_gpus(2))
    trial.gpus = 1
    outcome = trial.attempt().outcome
    assert (outcome.kind, outcome.reason) == ("Failed", "GpuUnavailable")
    assert "a device is missing: torch sees 1 for 2 ranks" in outcome.message
    trial.gpus = 0
    assert "The device is missing: the driver shows no GPU" in trial.attempt().outcome.message


@pytest.mark.simulated_cuda
def test_the_gpu_is_named_also_when_the_finished_run_is_opened_on_a_cpu(in_pod):
    trial = in_pod(simulated_cuda=True)
    assert trial.finish(workers=workers_with_gpus(1)).report.device == H100
    trial.simulated_cuda = False
    assert trial.finish().report.device == H100


@pytest.mark.matrix
@pytest.mark.simulated_cuda
def test_ranks_still_share_a_gpu_where_the_job_asks_for_more_ranks_than_gpus(in_pod):
    trial = in_pod(simulated_cuda=True, workers=workers_with_gpus(1, processesPerNode=2))
    trial.gpus = 1
    assert trial.finish().report.device == H100
    assert "2 ranks share 1 GPUs" in trial.log


def attention_backends(spec, group):
    return group.device.type, torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.flash_sdp_enabled()


@pytest.mark.simulated_cuda
def test_no_rank_on_a_gpu_lets_cudnn_plan_attention(make_trial):
    assert on_ranks(make_trial(simulated_cuda=True), 2, attention_backends) == [("cuda", False, True)] * 2
