"""The part `compile`: `strategy.compile` beside the uncompiled job and, on a GPU, beside TRL at its most compiled."""

import sys
from dataclasses import replace
from functools import partial
from operator import attrgetter
from statistics import median

import torch

from benchmarks.speed import sides
from benchmarks.speed.beside import OURS, each_ratio, fastest, in_turns, ratios, require_same_losses, rows_per_pass
from benchmarks.speed.work import Work, print_verdict

COMPILED, PEER = "ours, compiled", "TRL, the fastest with Liger or compilation"
_TARGET = 1.2


def compiled(work: Work, rounds: int) -> None:
    for lora in (True, False):
        first = _compiled(work, lora)
        runners = {OURS: partial(sides.ours, work, lora), COMPILED: partial(_compiled, work, lora)}
        if torch.cuda.is_available():
            runners[PEER] = partial(sides.trl, work, lora, _fastest_peer(work, lora))
        runs = in_turns(runners, rounds)
        print(f"\n| {'LoRA' if lora else 'All weights'} | Tokens/s | Compiled over it | Peak MiB | Start |")
        print("|---" * 5 + "|")
        for name, side in runs.items():
            figures = ("tokens_per_second", "peak_bytes", "start_seconds")
            speed, peak, start = (median(map(attrgetter(figure), side)) for figure in figures)
            faster = ratios(runs[COMPILED], side, "tokens_per_second") if name != COMPILED else ""
            print(f"| {name} | {speed:,.0f} | {faster} | {peak / 2**20:,.0f} | {start:.1f} s |")
        print(f"\nThose starts find the machine's cache. The first took {first.start_seconds:.0f} s.", flush=True)
        require_same_losses(runs, work.precision)
        if PEER in runs:
            ratio = median(each_ratio(runs[COMPILED], runs[PEER], "tokens_per_second"))
            print_verdict(f"Compiled, ours is {ratio:.2f} times as fast as TRL.", f"{_TARGET}", ratio >= _TARGET)


def _compiled(work: Work, lora: bool) -> sides.Run:
    cache = {"TORCHINDUCTOR_CACHE_DIR": str(work.folder / "inductor")}
    run = sides.ours(work, lora, cache, strategy={"compile": True})
    if not all(step["compiled"] for step in run.steps):
        sys.exit(f"The job did not stay compiled:\n{(work.folder / 'log').read_text()[-5000:]}")
    return run


def _fastest_peer(work: Work, lora: bool) -> dict[str, object]:
    """Liger and compilation do not always work together, or gain from each other, so each is tried alone too."""
    liger, compiles = {"use_liger_kernel": True}, {"torch_compile": True}
    layouts = ({}, {"padding_free": True, "attention": "flash_attention_2"})
    kinds = [layout | kind for layout in layouts for kind in (liger | compiles, liger, compiles)]
    candidates = [rows_per_pass(count, **kind) for count in (4, 16) for kind in kinds]
    return fastest(partial(sides.trl, replace(work, steps=max(2, work.steps // 2)), lora), candidates)


PARTS = {"compile": compiled}
