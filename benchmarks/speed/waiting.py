"""The parts in which the user's functions wait. Their models are small and random, so that the waiting counts."""

import sys
import time
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

import psutil

from benchmarks.speed import sides
from benchmarks.speed.beside import each_ratio, in_turns, ratios
from benchmarks.speed.functions.idling import CROWD, JUDGE_SECONDS
from benchmarks.speed.work import CODE, Work, print_verdict
from tests.support.models import save_tiny_model, write_rows

_GENERATIONS = 8
_COMPLETIONS, _MOST_JUDGING_SECONDS = 256, 6
_LEAST_SPEEDUP = 1.5
# Large enough for training to take longer than the calls of the server do.
_SLOWER_MODEL = {"hidden_size": 256, "intermediate_size": 1024, "num_hidden_layers": 4, "head_dim": 64}
# From the second step's peak to the last one's.
_MOST_GROWTH = 0.03


def _small_work(work: Work, rows: list[dict[str, Any]], steps: int, **sizes: int) -> Work:
    """Every step has all the rows."""
    model = save_tiny_model(work.folder / "small-model", max_position_embeddings=1024, **sizes)
    source = {"path": str(write_rows(work.folder / "small-rows.jsonl", rows))}
    return replace(work, model=str(model), source=source, steps=steps, batch=len(rows), method="grpo")


def _job(work: Work, grpo: dict[str, Any], **spec: Any) -> dict[str, Any]:
    return work.job(False, code=CODE, grpo={"generations": _GENERATIONS, "maxNewTokens": 4} | grpo, **spec)


def _require_all_episodes(run: sides.Run) -> sides.Run:
    if failed := sum(step["failedEpisodes"] for step in run.steps):
        sys.exit(f"{failed} episodes failed, so the job did not do all its work.")
    return run


def judge(work: Work, _rounds: int) -> None:
    notes = work.folder / "judged.txt"
    rows = [{"prompt": f"Row {number}", "notes": str(notes)} for number in range(_COMPLETIONS // _GENERATIONS)]
    work = _small_work(work, rows, steps=2)
    for kind, function in (("def", "judge"), ("async def", "async_judge")):
        notes.write_text("")
        run = sides.run_job(work, _job(work, {"rewards": [{"name": "judge", "entrypoint": f"idling:{function}"}]}))
        calls = sorted(tuple(map(float, line.split())) for line in notes.read_text().splitlines())
        if len(calls) != work.steps * _COMPLETIONS:
            sys.exit(f"The judge was called {len(calls)} times, for {work.steps * _COMPLETIONS} completions.")
        steps = (calls[:_COMPLETIONS], calls[_COMPLETIONS:])
        seconds = max(max(end for _, end in step) - step[0][0] for step in steps)
        whole = " and ".join(f"{step['seconds']:.1f} s" for step in run.steps)
        print_verdict(
            f"`{kind}`: a judge of {JUDGE_SECONDS:g} s scores {_COMPLETIONS} completions in {seconds:.1f} s. "
            f"The whole steps take {whole}.",
            f"at most {_MOST_JUDGING_SECONDS} s",
            seconds <= _MOST_JUDGING_SECONDS,
        )


def staleness(work: Work, rounds: int) -> None:
    def run(seconds: float, steps: int, max_staleness: int) -> sides.Run:
        rows = [{"question": f"{number} " * 100, "seconds": seconds} for number in range(8)]
        small = _small_work(work, rows, steps, **_SLOWER_MODEL)
        grpo = {"agent": {"entrypoint": "idling:slow_episode"}, "generations": 2, "maxStaleness": max_staleness}
        whole = _require_all_episodes(sides.run_job(small, _job(small, grpo)))
        # With staleness, the second step's episodes start with the first's, and nothing is sampled during the last.
        return replace(whole, steps=whole.steps[1:-1])

    seconds = 1 / run(0, 6, 0).steps_per_second
    print(f"A step without any waiting takes {seconds:.2f} s, so each episode now waits for as long.", flush=True)
    runs = in_turns({str(lag): partial(run, seconds, 9, lag) for lag in (0, 1)}, rounds)
    fresh, stale = (median(1 / run.steps_per_second for run in side) for side in runs.values())
    print_verdict(
        f"A step takes {fresh:.2f} s with `maxStaleness: 0` and {stale:.2f} s with 1, "
        f"which is {ratios(runs['1'], runs['0'], 'steps_per_second')} times as fast.",
        f"at least {_LEAST_SPEEDUP}",
        median(each_ratio(runs["1"], runs["0"], "steps_per_second")) >= _LEAST_SPEEDUP,
    )


def crowd(work: Work, _rounds: int) -> None:
    (notes := work.folder / "arrived.txt").write_text("")
    rows = [{"question": f"Row {number}", "notes": str(notes)} for number in range(CROWD // _GENERATIONS)]
    work, readings = _small_work(work, rows, steps=6), list[tuple[float, int]]()

    def watch(processes: list[psutil.Process]) -> None:
        readings.extend((time.time(), one.memory_info().rss) for one in processes if one.name() == "rank-0")

    rollouts = {"concurrency": CROWD, "episodeTimeoutSeconds": 180}
    job = _job(work, {"agent": {"entrypoint": "idling:episode_in_a_crowd"}}, rollouts=rollouts)
    print("| Step | Seconds | Rank 0's peak, MiB |\n|---|---|---|")
    peaks = []
    for step in _require_all_episodes(sides.run_job(work, job, watch=watch)).steps:
        peaks.append(max(size for at, size in readings if 0 <= step["time"] - at <= step["seconds"]))
        print(f"| {step['step']} | {step['seconds']:.1f} | {peaks[-1] / 2**20:,.0f} |")
    growth = peaks[-1] / peaks[1] - 1
    print_verdict(
        f"\nThe server held {CROWD} episodes at once in each step. After the second, memory changed by {growth:+.1%}.",
        f"a growth of at most {_MOST_GROWTH:.0%}",
        growth <= _MOST_GROWTH,
    )


PARTS = {"judge": judge, "staleness": staleness, "crowd": crowd}
