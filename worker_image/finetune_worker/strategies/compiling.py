"""Compiles an engine's regions at start-up, checks them against the uncompiled model, and then runs them."""

import logging
import signal
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from finetune_worker.compat import compiler
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.models.compiled.comparison import training_difference, with_varying_tokens
from finetune_worker.models.compiled.region import Call, Region
from finetune_worker.strategies.base import Strategy
from finetune_worker.strategies.probe import TOLERANCES, random_sequence

log = logging.getLogger(__name__)

MAX_COMPILATIONS = 3
# A compiler that takes longer than this is given up.
LIMIT_SECONDS = 1800
# These bound the relative difference in one region's output and gradients.
_REGION_TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.01, torch.bfloat16: 0.05}
_PROBE_SEQUENCES, _PROBE_LENGTH = 3, 12


def probe(strategy: Strategy, regions: Sequence[Region]) -> str | None:
    """Compiles the regions, and says why this rank cannot use them, if so. Every rank must call this.

    All compiling and every backward pass happens inside one region's call, away from the engine. So an error on one
    rank leaves no engine half way through a pass, and no other rank waiting in a collective.
    """
    setup = strategy.setup
    vocabulary = setup.model_spec.config.get_text_config().vocab_size
    length = min(_PROBE_LENGTH, setup.longest_sequence)
    sequences = [random_sequence(index, length, vocabulary) for index in range(_PROBE_SEQUENCES)]
    batch = MicroBatch.of(sequences, packed=True).to(setup.group.device)
    expected = _log_probs(strategy, batch)
    # A power of two lets attempts with nearly the same micro-batches share a cache.
    checker = _Checker(1 << (max(strategy.max_tokens, 2) - 1).bit_length(), _REGION_TOLERANCES[setup.dtype])
    for region in regions:
        region.run_by(checker.run)
    actual = _log_probs(strategy, batch)
    for region in regions:
        region.run_by(None)
    if checker.problem:
        return checker.problem
    # A low temperature magnifies rounding.
    tolerance = TOLERANCES[setup.dtype][0] / min(setup.temperature, 1)
    if len(expected) and not (difference := (actual - expected).abs().mean().item()) <= tolerance:
        return f"compiled log-probabilities differ by {difference:.2g} on average, and parity allows {tolerance:.2g}"
    return None


def _log_probs(strategy: Strategy, batch: MicroBatch) -> Tensor:
    """The result is empty on a rank that computes none, such as an early pipeline stage."""
    found = [torch.zeros(0)]

    def keep(log_probs: Tensor, _is_likeliest: Tensor, _batch: MicroBatch) -> Tensor:
        found.append(log_probs.cpu())
        return log_probs.new_zeros(1)

    strategy.measure([batch], keep)
    return found[-1]


class _Checker:
    """Runs each region in training and in evaluation, on the inputs that an evaluation brings it."""

    def __init__(self, usual_tokens: int, tolerance: float) -> None:
        self._usual_tokens, self._tolerance = usual_tokens, tolerance
        self._compilations_before = compiler.compilations()
        self._deadline = time.monotonic() + LIMIT_SECONDS
        self.problem: str | None = None

    def run(self, region: Region, call: Call) -> Any:
        if self.problem:
            return region.eager(call)
        try:
            with _ending_by(self._deadline), compiler.compiling(MAX_COMPILATIONS):
                difference = training_difference(region, with_varying_tokens(call, self._usual_tokens, training=True))
                output = region.compiled(with_varying_tokens(call, self._usual_tokens, training=False))
        except compiler.TooManyCompilations:
            self.problem = f"the layers differ so much that they need more than {MAX_COMPILATIONS} compilations"
        except _OutOfTime:
            self.problem = f"the compiler did not finish within {LIMIT_SECONDS} s"
        except Exception as error:
            log.warning("Compiling failed.", exc_info=True)
            self.problem = f"the compiler raised {compiler.describe(error)}"
        else:
            self.problem = self._problem_with(difference)
        return region.eager(call) if self.problem else output

    def _problem_with(self, difference: float) -> str | None:
        if compiler.compilations() == self._compilations_before:
            return "torch.compile has been turned off, as by TORCHDYNAMO_DISABLE"
        if not difference <= self._tolerance:
            return (
                f"a compiled layer's output or gradients differ by {difference:.2g} of their size, "
                f"and parity allows {self._tolerance:.2g}"
            )
        return None


class _OutOfTime(BaseException):
    """The compiler catches every Exception in places."""


@contextmanager
def _ending_by(deadline: float) -> Iterator[None]:
    def interrupt(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGALRM, interrupt)
    signal.alarm(max(1, round(deadline - time.monotonic())))
    try:
        yield
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, before)


class CompiledRun:
    """Runs the regions with the graphs that the probe has checked. It never compiles another."""

    def __init__(self, regions: Sequence[Region]) -> None:
        self._has_missed = self._has_logged = False
        for region in regions:
            region.run_by(self._run)

    def take_miss(self) -> bool:
        """Says whether a call has run uncompiled since this was last asked."""
        has_missed, self._has_missed = self._has_missed, False
        return has_missed

    def _run(self, region: Region, call: Call) -> Any:
        try:
            with torch.compiler.set_stance("fail_on_recompile"):
                return region.compiled(call)
        except RuntimeError as error:
            if not compiler.is_refusal_to_recompile(error):
                raise
            if not self._has_logged:
                log.warning("No compiled graph suits a call with %d tokens. %s", call.tokens, error)
            self._has_missed = self._has_logged = True
        return region.eager(call)
