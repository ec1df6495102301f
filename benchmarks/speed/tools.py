"""Episodes with a slow tool, beside TRL's GRPO with the same tool, model and questions."""

import json
import sys
from dataclasses import replace
from functools import partial
from statistics import mean, median
from typing import Any

import torch
from ruamel.yaml import YAML
from transformers.utils import get_json_schema

from benchmarks.speed import sides
from benchmarks.speed.beside import OURS, TUNED, each_ratio, in_turns, ratios
from benchmarks.speed.functions.tracking import TOOL_SECONDS, track
from benchmarks.speed.work import CODE, Work, print_verdict
from finetune_worker.run.episodes import Occasion, read_episodes
from finetune_worker.storage.folder_store import FolderStore
from tests.support.jobs import ROOT
from tests.support.models import write_rows

_EXAMPLE = ROOT / "examples/parcels"
_GENERATIONS, _MAX_NEW_TOKENS = 4, 40
_LEAST_RATIO = 2
# The share of episodes that have to call the tool, on each side.
_LEAST_CALLS = 0.75


def _taught_to_call(work: Work) -> str:
    """The model after the example's sft, which gives it a template with tools too."""
    job = YAML(typ="safe").load(_EXAMPLE / "1-sft.yaml")
    job["metadata"]["name"] = work.run_folder.name
    job["spec"]["model"] = work.job(True)["spec"]["model"] | {"chatTemplateFrom": {"builtin": "chatml"}}
    job["spec"]["data"]["train"] = [{"path": str(_EXAMPLE / "other-tools.jsonl")}]
    sides.run_job(work, job)
    return str((work.run_folder / "merged").rename(work.folder / "caller"))


def _ours(work: Work, job: dict[str, Any]) -> sides.Run:
    run, store = sides.run_job(work, job), FolderStore(work.run_folder)
    for step in run.steps:
        episodes = read_episodes(store, Occasion(step["step"]))
        step["toolCalls"] = mean(sum(message["role"] == "tool" for message in one.messages) for one in episodes)
    return run


def _trl(work: Work, job: dict[str, Any], steps: int, settings: dict[str, Any]) -> sides.Run:
    order = {"job": job["spec"], "settings": {"max_steps": steps, **settings}}
    return sides.run_peer(work, "benchmarks.speed.tools_peer", order)


def _fastest(work: Work, job: dict[str, Any]) -> dict[str, Any]:
    small, large = (16, 64) if torch.cuda.is_available() else (2, 8)
    candidates: list[dict[str, Any]] = [{"per_device_train_batch_size": count} for count in (small, large)]
    # It shares the prompts' prefixes. Its cache would otherwise take half of the memory.
    batching = {"transformers_continuous_batching_config": {"max_memory_percent": 0.1}}
    candidates.append(candidates[0] | {"use_transformers_continuous_batching": True} | batching)
    seconds = []
    for settings in candidates:
        try:
            seconds.append(_trl(work, job, 1, settings).steps[0]["seconds"])
            print(f"TRL with {settings}: {seconds[-1]:.1f} s for its first step", flush=True)
        except sides.Failed as failure:
            seconds.append(float("inf"))
            print(f"TRL with {settings} does not run here: {str(failure).strip().splitlines()[-1]:.200}", flush=True)
    return candidates[seconds.index(min(seconds))]


def tools(work: Work, rounds: int) -> None:
    if work.model == str(work.folder / "model"):
        print("Left out: a random model cannot learn to call a tool in a few steps. Name a trained one with --model.")
        return
    batch, schema = max(1, work.batch // _GENERATIONS), json.dumps(get_json_schema(track))
    rows = [
        {"question": f"Where is parcel {100 + 7 * row} now?", "schema": schema} for row in range(work.steps * batch)
    ]
    source = {"path": str(write_rows(work.folder / "questions.jsonl", rows))}
    work = replace(work, model=_taught_to_call(work), source=source, batch=batch, method="grpo")
    grpo = {"agent": {"entrypoint": "tracking:episode"}, "generations": _GENERATIONS, "maxNewTokens": _MAX_NEW_TOKENS}
    job = work.job(True, code=CODE, grpo=grpo)
    # The random rewards would otherwise soon unteach the calls, and differently on each side.
    job["spec"]["training"]["learningRate"] = 1e-6
    runners = {OURS: partial(_ours, work, job), TUNED: partial(_trl, work, job, work.steps, _fastest(work, job))}
    runs = in_turns(runners, rounds)

    print("\n| | Episodes/s | Tool calls in an episode | Peak MiB |\n|---|---|---|---|")
    calls = {name: mean(step["toolCalls"] for run in side for step in run.steps[1:]) for name, side in runs.items()}
    for name, side in runs.items():
        speed = median(run.steps_per_second for run in side) * batch * _GENERATIONS
        print(f"| {name} | {speed:.2f} | {calls[name]:.2f} | {median(run.peak_bytes for run in side) / 2**20:,.0f} |")
    if min(calls.values()) < _LEAST_CALLS:
        sys.exit("Too few episodes called the tool: the sides did not do the work that was to be measured.")
    compared = runs[OURS], runs[TUNED], "steps_per_second"
    print_verdict(
        f"\nWith a tool that takes {TOOL_SECONDS} s, ours runs {ratios(*compared)} times TRL's episodes a second.",
        f"at least {_LEAST_RATIO}",
        median(each_ratio(*compared)) >= _LEAST_RATIO,
    )


PARTS = {"tools": tools}
