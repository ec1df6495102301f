"""The counting benchmark agrees with the arithmetic of a model, and our steps stay below the plain one's counts."""

import json
import subprocess
import sys
from collections import Counter

import pytest

from benchmarks.gpu_model.work import MICRO_BATCH_TOKENS, RANKS, rows
from finetune_worker.data.micro_batches import micro_batches
from tests.support.cluster.checkout import ROOT

pytestmark = [pytest.mark.simulated_cuda, pytest.mark.slow, pytest.mark.matrix]

# Of Qwen3 1.7B: the matrices and the vectors of one layer and the last norm, and the tied embedding.
MATRICES, VECTORS, EMBEDDING = 2048 * (2 * 2048 + 2 * 1024 + 3 * 6144), 3 * 2048 + 2 * 128, 151936 * 2048


@pytest.fixture(scope="module")
def counts(tmp_path_factory):
    path = tmp_path_factory.mktemp("counts") / "counts.json"
    options = ["full", "--layers=1", "--engines=ddp,megatron", f"--json={path}"]
    subprocess.run([sys.executable, "-m", "benchmarks.gpu_model", *options], cwd=ROOT, check=True)
    sides = json.loads(path.read_text())["full"]
    return {side: sum(map(Counter, operators.values()), Counter()) for side, operators in sides.items()}


@pytest.mark.parametrize("engine", ["ddp", "megatron"])
def test_the_flops_are_those_of_the_model(counts, engine):
    batches = micro_batches(rows(), 0, RANKS, MICRO_BATCH_TOKENS)
    lengths = [length for batch in batches for length in batch.layout.lengths]
    products = 6 * (MATRICES * sum(lengths) + EMBEDDING * sum(len(batch.targets) for batch in batches))
    attention = 7 * 2048 * sum(length * (length + 1) for length in lengths)
    assert counts[engine]["flops"] == pytest.approx(products + attention, rel=1e-6)


@pytest.mark.parametrize(("side", "bytes_a_weight"), [("plain", 8), ("ddp", 8), ("megatron", 6)])
def test_each_gradient_is_reduced_once(counts, side, bytes_a_weight):
    least = bytes_a_weight * (MATRICES + VECTORS + EMBEDDING) * (RANKS - 1) / RANKS
    assert counts[side]["sent"] == pytest.approx(least, rel=1e-4)


@pytest.mark.parametrize("engine", ["ddp", "megatron"])
def test_an_engine_does_less_than_the_plain_step(counts, engine):
    assert [
        kind for kind in ("flops", "bytes", "launches") if not 0 < counts[engine][kind] < counts["plain"][kind]
    ] == []


@pytest.mark.parametrize("engine", ["ddp", "megatron"])
def test_the_host_waits_once_in_a_step(counts, engine):
    assert counts[engine]["waits"] == counts["plain"]["waits"] == 1
