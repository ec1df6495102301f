"""Compares a run with what a release made of the same job when nothing disturbed it."""

import pytest
import torch
from safetensors.torch import load_file

from tests.support.trial import read_metrics

# These say when and by which attempt a step was made.
_CIRCUMSTANCES = ("attempt", "writer", "time", "seconds", "microBatches", "compiled")


def _tolerance(release, name):
    """The release ran on another CPU, whose kernels round differently."""
    precision = release.training_job(name)["spec"].get("strategy", {}).get("precision", "fp32")
    return 1e-4 if precision == "fp32" else 1e-2


def assert_same_curve(metrics, release, name):
    expected = read_metrics((release.recorded / f"expected/{name}/metrics.jsonl").read_text())
    tolerance = _tolerance(release, name)
    assert [line["step"] for line in metrics] == [line["step"] for line in expected]
    for line, theirs in zip(metrics, expected, strict=True):
        for key in theirs.keys() - _CIRCUMSTANCES:
            # The loss of grpo and the margin of dpo are differences, so they may lie close to zero.
            close = pytest.approx(theirs[key], rel=tolerance, abs=tolerance / 20)
            assert line.get(key) == close, f"{key} of step {line['step']}"


def assert_same_weights(weights, release, name):
    expected = load_file(release.recorded / f"expected/{name}/final.safetensors")
    torch.testing.assert_close(weights, expected, atol=_tolerance(release, name), rtol=0)
