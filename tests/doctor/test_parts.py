"""The doctor's time limits, comparisons, tables and arithmetic."""

import asyncio
import math
import time
from dataclasses import replace
from typing import get_args

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from finetune_api.how import Strategy
from finetune_client.cli.main import app
from finetune_worker.doctor.checks import CheckRunner
from finetune_worker.doctor.curves import FP32_TOLERANCE, StepResult, compare
from finetune_worker.doctor.hardware import Gpu, gpu_is_installed, peak_flops
from finetune_worker.doctor.machine import describe_devices
from finetune_worker.doctor.results import ENGINES, CheckFailed, CheckResult
from finetune_worker.doctor.tasks import random_model
from finetune_worker.doctor.workload import MODEL_FOLDER, SMALL, TINY, for_memory

STEP = StepResult(1, loss=2.0, grad_norm=1.0, tokens=100, ended_at=0)


async def hang():
    await asyncio.Event().wait()


async def crash():
    raise ZeroDivisionError("a planted error")


async def succeed():
    return CheckResult("Fine.")


def outcomes(tmp_path, time_limit, deadline, *work):
    published = {}
    (tmp_path / "log").touch()
    checks = CheckRunner(time_limit, deadline, tmp_path / "log", lambda check: published.update({check.name: check}))
    for each in work:
        asyncio.run(checks.run(each.__name__, each))
    return list(published.values())


def test_the_checks_go_on_after_one_has_hung_and_one_has_raised(tmp_path):
    hung, crashed, last = outcomes(tmp_path, 0.01, math.inf, hang, crash, succeed)
    assert [hung.status, crashed.status, last.status] == ["failed", "failed", "passed"]
    assert "did not end" in hung.summary
    assert "ZeroDivisionError: a planted error" in crashed.summary


def test_a_check_that_has_no_time_left_fails(tmp_path):
    (late,) = outcomes(tmp_path, 460, time.monotonic(), succeed)
    assert late.status == "failed"
    assert "Raise --time-limit" in late.summary


@pytest.mark.parametrize(
    "change", [{"loss": 2.001}, {"loss": math.nan}, {"grad_norm": 1.01}, {"grad_norm": None}, {"tokens": 99}], ids=str
)
def test_a_step_that_differs_is_a_failure(change):
    with pytest.raises(CheckFailed, match="the plain loop"):
        compare([replace(STEP, **change)], [STEP], FP32_TOLERANCE, "the plain loop")


def test_runs_that_overflow_in_the_same_step_agree():
    overflowed = replace(STEP, grad_norm=None)
    assert compare([overflowed], [overflowed], FP32_TOLERANCE, "the plain loop").status == "passed"


def test_a_run_without_steps_is_a_failure():
    with pytest.raises(CheckFailed, match="same steps"):
        compare([], [STEP], FP32_TOLERANCE, "the plain loop")


def test_the_doctor_knows_every_engine():
    assert {"auto", *ENGINES} == set(get_args(Strategy.model_fields["type"].annotation))


def test_an_unknown_engine_is_refused():
    result = CliRunner().invoke(app, ["doctor", "--engine", "zero"])
    assert result.exit_code == 2
    assert "Use one of ddp, fsdp" in result.stderr


@pytest.mark.parametrize(
    ("name", "peak"),
    [
        ("NVIDIA H100 80GB HBM3", 989e12),
        ("NVIDIA H100 PCIe", 756e12),
        ("NVIDIA A100-SXM4-40GB", 312e12),
        ("NVIDIA A100 80GB PCIe", 312e12),
        ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", None),
        ("NVIDIA H200 NVL", None),
        ("NVIDIA RTX A1000", None),
    ],
)
def test_only_a_listed_gpu_has_a_peak(name, peak):
    assert peak_flops(name) == peak


@pytest.mark.parametrize(
    ("vendor", "kind", "is_gpu"),
    [("0x10de", "0x030200", True), ("0x10de", "0x068000", False), ("0x1a03", "0x030000", False)],
    ids=["h100", "nvswitch", "a-servers-console"],
)
def test_a_gpu_without_a_driver_is_found_on_the_bus(tmp_path, vendor, kind, is_gpu):
    (device := tmp_path / "sys/bus/pci/devices/0000:01:00.0").mkdir(parents=True)
    (device / "vendor").write_text(f"{vendor}\n")
    (device / "class").write_text(f"{kind}\n")
    assert gpu_is_installed(tmp_path) == is_gpu


@pytest.mark.parametrize(
    ("free", "shared", "words"), [(40, 2**34, "Other processes use 40.00 GiB of GPU 1"), (80, 2**26, "/dev/shm")]
)
def test_a_busy_gpu_and_little_shared_memory_are_warnings(free, shared, words):
    idle = Gpu(name="H100", capability="9.0", memory_bytes=80 * 2**30, free_bytes=80 * 2**30, has_bf16=True)
    found = describe_devices([idle, idle.model_copy(update={"free_bytes": free * 2**30})], 2**40, shared)
    assert found.status == "warning"
    assert words in found.summary


def test_the_model_grows_with_the_gpus_memory():
    sizes = [for_memory(gib * 2**30).matrix_weights for gib in (0, 7, 14, 39, 78)]
    assert sizes == sorted(set(sizes))
    assert sizes[0] == SMALL.matrix_weights
    assert sizes[-1] > 1e9


def test_the_flops_are_those_that_torch_counts(tmp_path):
    random_model.write(TINY, tmp_path, rows=1, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / MODEL_FOLDER, attn_implementation="eager")
    ids = torch.arange(40)[None]
    with FlopCounterMode(display=False) as counter:
        model(ids, labels=ids).loss.backward()
    counted = counter.get_flop_counts()["Global"]
    # Eager attention computes the whole square, and only its causal half is needed.
    needed = counted[torch.ops.aten.mm] + counted[torch.ops.aten.bmm] / 2
    assert TINY.flops([40], lora=False) == pytest.approx(needed, rel=1e-4)
