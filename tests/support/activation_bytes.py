"""Counts the bytes that a rank's tensors take in one real micro-batch."""

from typing import NamedTuple

import numpy as np

from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.engines import build, micro_batches_on_device
from tests.support.live_bytes import LiveBytes


class Bytes(NamedTuple):
    # What the forward pass has left for the backward pass.
    held: int
    peak: int


def activation_bytes(spec, group, tokens):
    """For `on_ranks`: the activations of one sequence of this length."""
    return activation_bytes_of(build(spec, group, tokens, weighs_targets_equally=True), _one_row(tokens))


def activation_bytes_of(strategy, rows):
    """The bytes with these rows, less those with a very short one, which are the weights' and their gradients'."""

    def count(rows):
        batches, held = micro_batches_on_device(strategy, rows), []

        def loss_of(log_probs, batch):
            held.append(counter.total)
            return loss_function(rows)(log_probs, batch)

        with LiveBytes() as counter:
            strategy.accumulate(batches, loss_of)
        strategy.update(0.0, 1.0)
        return max(held), counter.peak

    # Some engines make their buffers in the first step.
    count(_one_row(2))
    return Bytes(*(whole - fixed for whole, fixed in zip(count(rows), count(_one_row(2)), strict=True)))


def _one_row(length):
    return [[TokenSequence.of(np.random.default_rng(0).integers(0, 256, length).tolist(), [True] * length)]]
