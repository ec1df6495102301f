"""The parts that are measured beside TRL."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from operator import attrgetter
from statistics import mean, median
from typing import Any

import torch

from benchmarks.speed import ceiling, sides
from benchmarks.speed.sides import Failed, Run
from benchmarks.speed.work import Work
from finetune_worker.compat import cpu_matmul

OURS, TUNED, DEFAULTS, PATCHED = "ours", "TRL, tuned", "TRL's defaults", "TRL, tuned and patched"
# Relative. In fp32 it is what the engines are held to.
_TOLERANCES = {"fp32": 1e-4, "bf16": 0.02}
_LENGTH_TOLERANCE = 0.25


def rows_per_pass(count: int, **more: Any) -> dict[str, Any]:
    return {"per_device_train_batch_size": count, "activation_checkpointing": False, **more}


def _sft_candidates() -> list[dict[str, Any]]:
    if not torch.cuda.is_available():
        return [rows_per_pass(1), rows_per_pass(2, padding_free=True)]
    flash = {"padding_free": True, "attention": "flash_attention_2"}
    kinds = ({}, {"padding_free": True}, flash, {"torch_compile": True}, flash | {"use_liger_kernel": True})
    return [rows_per_pass(count, **kind) for count in (4, 16) for kind in kinds]


def _fastest(
    work: Work, lora: bool, candidates: list[dict[str, Any]], speed: str = "tokens_per_second"
) -> dict[str, Any]:
    return fastest(partial(sides.trl, replace(work, steps=max(2, work.steps // 2)), lora), candidates, speed)


def fastest(
    run_trl: Callable[[dict[str, Any]], Run], candidates: list[dict[str, Any]], speed: str = "tokens_per_second"
) -> dict[str, Any]:
    speeds = []
    for settings in candidates:
        try:
            speeds.append(getattr(run_trl(settings), speed))
            print(f"TRL with {settings}: {speeds[-1]:,.0f} tokens/s", flush=True)
        except Failed as failure:
            speeds.append(0)
            print(f"TRL with {settings} does not run here: {str(failure).strip().splitlines()[-1]:.200}", flush=True)
    return candidates[speeds.index(max(speeds))]


def in_turns(runners: dict[str, Callable[[], Run]], rounds: int) -> dict[str, list[Run]]:
    """Every other round goes backward, so that a machine that drifts favours no side."""
    runs: dict[str, list[Run]] = {name: [] for name in runners}
    for number in range(rounds):
        for name in list(runners)[:: -1 if number % 2 else 1]:
            runs[name].append(runners[name]())
    return runs


def each_ratio(ours: list[Run], theirs: list[Run], figure: str) -> list[float]:
    return [getattr(one, figure) / getattr(other, figure) for one, other in zip(ours, theirs, strict=True)]


def ratios(ours: list[Run], theirs: list[Run], figure: str) -> str:
    each = each_ratio(ours, theirs, figure)
    return f"{median(each):.2f} ({min(each):.2f} to {max(each):.2f})"


def require_same_losses(runs: dict[str, list[Run]], precision: str) -> None:
    worst = max(
        abs(theirs["loss"] / ours["loss"] - 1)
        for side in runs.values()
        for run in side
        for ours, theirs in zip(runs[OURS][0].steps, run.steps, strict=True)
    )
    print(f"\nThe losses agree to {worst:.0e}.")
    if not worst <= _TOLERANCES[precision]:
        sys.exit("That is too far apart: the sides did not do the same work.")


def _table(runs: dict[str, list[Run]], share_of_ceiling: Callable[[float], str]) -> None:
    figures = ("tokens_per_second", "peak_bytes", "start_seconds")
    print("\n| | Tokens/s | Of the ceiling | Ours over it | Peak MiB | Ours over it | Start | Ours over it |")
    print("|---" * 8 + "|")
    for name, side in runs.items():
        speed, peak, start = (median(map(attrgetter(figure), side)) for figure in figures)
        faster, larger, later = (ratios(runs[OURS], side, figure) if name != OURS else "" for figure in figures)
        cells = f"{speed:,.0f} | {share_of_ceiling(speed)} | {faster} | {peak / 2**20:,.0f} | {larger}"
        print(f"| {name} | {cells} | {start:.1f} s | {later} |", flush=True)


def sft(work: Work, rounds: int, lora: bool) -> None:
    tuned = _fastest(work, lora, _sft_candidates())
    runners = {
        OURS: partial(sides.ours, work, lora),
        TUNED: partial(sides.trl, work, lora, tuned),
        PATCHED: partial(sides.trl, work, lora, tuned | {"patched": True}),
        DEFAULTS: partial(sides.trl, work, lora, {}),
    }
    peak = ceiling.flops_per_second(work.precision)
    runs = in_turns(runners, rounds)
    peak, flops = max(peak, ceiling.flops_per_second(work.precision)), ceiling.flops_per_token(work, lora)
    _table(runs, lambda speed: f"{speed * flops / peak:.0%}")
    later = ratios(runs[OURS], runs[TUNED], "first_loss_seconds")
    print(f"\nUntil its first step ends, ours takes {later} of the tuned TRL's time.")
    print(f"A token takes {flops / 1e9:.2f} GFLOP, and large products reach {peak / 1e9:,.0f} GFLOP/s here.")
    print("A share of that ceiling is the model FLOPs utilisation, against the measured peak.")
    require_same_losses(runs, work.precision)


def _beside_tuned(work: Work, rounds: int, candidates: list[dict[str, Any]], speed: str) -> dict[str, list[Run]]:
    tuned = _fastest(work, True, candidates, speed)
    runners = {OURS: partial(sides.ours, work, True), TUNED: partial(sides.trl, work, True, tuned)}
    if not torch.cuda.is_available() and cpu_matmul.tune():
        runners[PATCHED] = partial(sides.trl, work, True, tuned | {"patched": True})
    runs = in_turns(runners, rounds)
    print("\n| With LoRA | Tokens/s | Ours over it | Peak MiB |\n|---|---|---|---|")
    for name, side in runs.items():
        speeds, peak = (median(map(attrgetter(figure), side)) for figure in (speed, "peak_bytes"))
        faster = ratios(runs[OURS], side, speed) if name != OURS else ""
        print(f"| {name} | {speeds:,.0f} | {faster} | {peak / 2**20:,.0f} |")
    return runs


def dpo(work: Work, rounds: int) -> None:
    counts = (4, 16) if torch.cuda.is_available() else (1, 4)
    candidates = [rows_per_pass(count, precompute_ref_log_probs=ahead) for count in counts for ahead in (False, True)]
    require_same_losses(_beside_tuned(work.for_dpo(), rounds, candidates, "overall_tokens_per_second"), work.precision)


def kto(work: Work, rounds: int) -> None:
    """TRL takes its KL term over a micro-batch. Where that is less than a step, the losses agree only roughly."""
    counts = (4, 16) if torch.cuda.is_available() else (2, 4)
    candidates = [rows_per_pass(count, precompute_ref_log_probs=ahead) for count in counts for ahead in (False, True)]
    require_same_losses(_beside_tuned(work.for_kto(), rounds, candidates, "overall_tokens_per_second"), "bf16")


def grpo(work: Work, rounds: int) -> None:
    _sampling(work.for_grpo(), rounds)


def distill(work: Work, rounds: int) -> None:
    _sampling(replace(work, method="distill"), rounds)


def _sampling(work: Work, rounds: int) -> None:
    candidates = [rows_per_pass(count) for count in ((16, 64) if torch.cuda.is_available() else (2, 8))]
    runs = _beside_tuned(work, rounds, candidates, "tokens_per_second")
    ours, theirs = (mean(step["completionLength"] for step in side[0].steps[1:]) for side in (runs[OURS], runs[TUNED]))
    print(f"\nThe sides sample differently. A completion has {ours:.1f} tokens in ours, and {theirs:.1f} in TRL's.")
    if abs(ours / theirs - 1) > _LENGTH_TOLERANCE:
        sys.exit("That is too far apart: the sides did not do the same work. Use more steps.")


PARTS = {"lora": partial(sft, lora=True), "full": partial(sft, lora=False), "dpo": dpo, "grpo": grpo}
PARTS |= {"kto": kto, "distill": distill}
