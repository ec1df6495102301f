"""Holds the parts of `Strategy.measure` that all engines share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from finetune_worker.common import heartbeat
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.strategies.base import Measure, Setup


@contextmanager
def evaluating(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Turns off dropout and gradients for a block, and restores the random generators after it."""
    # Some models draw random numbers even without dropout.
    with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        model.eval()
        try:
            yield
        finally:
            model.train()


def apply_measure(measure: Measure, scores: Tensor, batch: MicroBatch) -> Tensor:
    """Calls `measure` with the two columns of `scores`, which `lm_head.token_logprobs_with_greedy` returned."""
    return measure(scores[:, 0], scores[:, 1].bool(), batch)


def sum_over_micro_batches(values: Sequence[Tensor], device: torch.device) -> Tensor:
    return torch.stack(list(values)).sum(0) if values else torch.zeros((), device=device)


def measure_each(
    model: torch.nn.Module,
    forward: Callable[..., Tensor],
    batches: Sequence[MicroBatch],
    measure: Measure,
    setup: Setup,
) -> Tensor:
    """Sums `measure` over the micro-batches. `forward` calls `model`, through the engine's wrapper if there is one."""
    values = []
    with evaluating(model, setup.group.device):
        for batch in setup.with_media(batches):
            values.append(apply_measure(measure, forward(batch, with_greedy=True), batch))
            heartbeat.beat()
    return setup.mesh.counted_once(sum_over_micro_batches(values, setup.group.device))
