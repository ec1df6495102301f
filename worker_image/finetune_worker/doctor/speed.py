"""Measures the worker's speed and memory with the settings that `auto` chooses.

It puts them beside those of a plain transformers loop, and of the worker with `strategy.compile`.
"""

import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from finetune_api.messages import RunReport
from finetune_api.spec import Spec
from finetune_worker.common.errors import NOT_COMPILED
from finetune_worker.doctor import attempts
from finetune_worker.doctor.checks import CheckRunner
from finetune_worker.doctor.curves import DEEP_HALF_TOLERANCE, FP32_TOLERANCE, StepResult, compare
from finetune_worker.doctor.machine import Machine, in_gib
from finetune_worker.doctor.processes import in_process, in_processes
from finetune_worker.doctor.results import CheckFailed, CheckResult
from finetune_worker.doctor.workload import LORA_RANK, Workload

# The first steps are not timed: they choose kernels and fill the allocator.
_STEPS, _UNTIMED_STEPS = 10, 2
# Only the first steps are compared, because rounding in half precision may later take the two runs apart.
_COMPARED_STEPS = 2
# The job is longer than the measurement, so that it writes no checkpoint of a large model.
_ENDLESS = 10**6
# `auto` fills 80% of the memory, so with a peak above this multiple of the estimate its settings would not fit.
_MAX_PEAK_TO_ESTIMATE = 1.25


async def check_speed(runner: CheckRunner, machine: Machine, workload: Workload, compiled: bool) -> None:
    lengths: list[int] = []

    async def write_model() -> CheckResult:
        rows = _STEPS * workload.rows_per_step * machine.ranks
        lengths.extend(await in_process("random_model.write", workload, _inputs(machine), rows, machine.device))
        summary = (
            f"A random Llama of {workload.matrix_weights / 1e6:,.0f}M weights in {machine.precision}, with "
            f"{rows // _STEPS} rows of up to {workload.longest_row:,} tokens in a step."
        )
        return CheckResult(summary, {"weights": workload.matrix_weights, "precision": machine.precision})

    if not await runner.run("model for speed", write_model):
        return
    measured = {}
    for kind, lora in (("all weights", False), ("LoRA", True)):
        comparison = _SpeedComparison(machine, workload, lengths, lora, runner.seconds_for_each)
        if await runner.run(f"speed, {kind}", comparison.worker):
            measured[kind] = comparison
            await runner.run(f"memory, {kind}", comparison.memory)
        else:
            runner.skip(f"memory, {kind}", "The worker did not run.")
        await runner.run(f"plain loop, {kind}", comparison.plain_loop)
    # Compiling is slow and no job depends on it, so it gets the time that is left.
    for kind, comparison in measured.items() if compiled else ():
        await runner.run(f"compiled, {kind}", comparison.compiled, is_optional=True)


def _inputs(machine: Machine) -> Path:
    return machine.scratch / "speed"


@dataclass
class _SpeedComparison:
    """The checks that train one workload with the worker, and then in the other ways."""

    machine: Machine
    workload: Workload
    # The lengths of the rows in tokens, in their order.
    lengths: list[int]
    lora: bool
    seconds: float
    _steps: list[StepResult] = field(default_factory=list)
    _peak_memory: int = 0

    async def worker(self) -> CheckResult:
        self._steps, self._peak_memory, _ = await self._train(compiles=False)
        return self._speed(self._steps, self._peak_memory)

    async def compiled(self) -> CheckResult:
        began = time.time()
        steps, peak_memory, report = await self._train(compiles=True)
        if reasons := [notice.message for notice in report.notices if notice.reason == NOT_COMPILED]:
            raise CheckFailed(reasons[0])
        self._require_same_work(steps)
        result, seconds = self._speed(steps, peak_memory), steps[0].ended_at - began
        ratio = _tokens_per_second(steps) / _tokens_per_second(self._steps)
        summary = f"{result.summary} That is {ratio:.2f} times as fast as uncompiled, after a start of {seconds:.0f} s."
        return CheckResult(summary, result.figures | {"compiledSpeedRatio": ratio, "startSeconds": seconds})

    async def _train(self, compiles: bool) -> tuple[list[StepResult], int, RunReport]:
        storage = self.machine.scratch / f"speed-{'lora' if self.lora else 'all'}{'-compiled' * compiles}"
        spec = self._spec(_ENDLESS, compiles)
        peak_memory, report = await attempts.measure(spec, storage, self.seconds, _STEPS, self.machine.device)
        return attempts.steps_in(storage)[:_STEPS], peak_memory, report

    async def memory(self) -> CheckResult:
        spec, machine = self._spec(_ENDLESS), self.machine
        estimate, settings = await in_process("memory.estimate", spec, machine.scratch, machine.device)
        share = self._peak_memory / estimate
        summary = f"The peak is {share:.0%} of the estimate of {in_gib(estimate)}, for {settings}."
        result = CheckResult(summary, {"peakMemoryBytes": self._peak_memory, "estimateBytes": estimate})
        if share <= _MAX_PEAK_TO_ESTIMATE:
            return result
        advice = "Here `auto` may choose settings that run out of memory, and then step down."
        return replace(result, summary=f"{summary} {advice}", status="warning")

    async def plain_loop(self) -> CheckResult:
        with attempts.rendezvous(self._spec(_STEPS), _inputs(self.machine)) as (launches, listener):
            each = [
                (launch, None if launch.rank else listener, self.workload.rows_per_micro_batch) for launch in launches
            ]
            results = await in_processes("plain_loop.on_ranks", each)
        steps = results[0][0]
        result = self._speed(steps, max(peak for _, peak in results))
        if not self._steps:
            return result
        self._require_same_work(steps)
        ratio = _tokens_per_second(self._steps) / _tokens_per_second(steps)
        summary = f"{result.summary} The worker is {ratio:.2f} times as fast."
        return CheckResult(summary, result.figures | {"workerSpeedRatio": ratio})

    def _require_same_work(self, steps: list[StepResult]) -> None:
        """A ratio of speeds means nothing otherwise."""
        tolerance = FP32_TOLERANCE if self.machine.precision == "fp32" else DEEP_HALF_TOLERANCE
        compare(steps[:_COMPARED_STEPS], self._steps[:_COMPARED_STEPS], tolerance, "the worker's run")

    def _speed(self, steps: list[StepResult], peak_memory: int) -> CheckResult:
        timed = self.lengths[_UNTIMED_STEPS * self.workload.rows_per_step * self.machine.ranks :]
        speed = _tokens_per_second(steps)
        flops = speed * self.workload.flops(timed, self.lora) / sum(timed)
        figures = {"tokensPerSecond": speed, "flopsPerSecond": flops, "peakMemoryBytes": peak_memory}
        share = "no peak is known for this device"
        if peak := self.machine.peak_flops:
            figures["flopsUtilisation"] = flops / peak
            share = f"{flops / peak:.1%} of the peak"
        rate = f"{flops / 1e12:,.1f} TFLOP/s" if flops >= 1e12 else f"{flops / 1e9:,.1f} GFLOP/s"
        return CheckResult(f"{speed:,.0f} tokens/s, {rate} ({share}), and up to {in_gib(peak_memory)} a rank.", figures)

    def _spec(self, steps: int, compiles: bool = False) -> Spec:
        more = {"lora": {"rank": LORA_RANK}} if self.lora else {}
        training = {"maxSteps": steps, "learningRate": 2e-4 if self.lora else 2e-5}
        strategy = {"precision": self.machine.precision, "compile": compiles}
        settings = {"strategy": strategy, "checkpoint": {"everySeconds": _ENDLESS}}
        return self.workload.spec(_inputs(self.machine), self.machine.ranks, training, **settings, **more)


def _tokens_per_second(steps: list[StepResult]) -> float:
    """Returns the throughput of all ranks together, including the time between the steps."""
    seconds = steps[-1].ended_at - steps[_UNTIMED_STEPS - 1].ended_at
    return sum(step.tokens for step in steps[_UNTIMED_STEPS:]) / seconds
