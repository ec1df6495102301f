"""Counts the bytes that a rank's tensors take at the peak of one real micro-batch."""

import numpy as np

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.engines import build, micro_batches_on_device
from tests.support.live_bytes import LiveBytes


def activation_bytes(spec, group, tokens):
    """For `on_ranks`: the activations of one sequence of this length."""
    return activation_bytes_of(build(spec, group, tokens, weighs_targets_equally=True), _one_row(tokens))


def activation_bytes_of(strategy, rows):
    """The peak with these rows, less that with a very short one, which is that of the weights and their gradients."""

    def peak(rows):
        batches = micro_batches_on_device(strategy, rows)
        with LiveBytes() as counter:
            strategy.accumulate(batches, loss_function(rows))
        strategy.update(0.0, 1.0)
        return counter.peak

    # Some engines make their buffers in the first step.
    peak(_one_row(8))
    return peak(rows) - peak(_one_row(8))


def _one_row(length):
    return [[TokenSequence.of(np.random.default_rng(0).integers(0, 256, length).tolist(), [True] * length)]]
