"""Counts the bytes that a rank's tensors take at the peak of one real micro-batch."""

import numpy as np

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.engines import build, micro_batches_on_device
from tests.support.live_bytes import LiveBytes


def activation_bytes(spec, group, tokens):
    """For `on_ranks`. The peak is that of one sequence of this length, less that of a very short one."""
    strategy = build(spec, group, tokens, weighs_targets_equally=True)

    def peak(length):
        rows = [[TokenSequence.of(np.random.default_rng(0).integers(0, 256, length).tolist(), [True] * length)]]
        batches = micro_batches_on_device(strategy, rows)
        with LiveBytes() as counter:
            strategy.accumulate(batches, loss_function(rows))
        strategy.update(0.0, 1.0)
        return counter.peak

    return peak(tokens) - peak(8)
