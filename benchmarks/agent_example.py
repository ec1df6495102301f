"""Runs examples/parcels for some seeds, and prints its held-out rewards and its minutes.

python -m benchmarks.agent_example [--seeds 1 2 3] [--storage FOLDER]
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.command import FINETUNE
from tests.support.jobs import ROOT

EXAMPLE = ROOT / "examples/parcels"
MOST_BEFORE, LEAST_AFTER, MOST_MINUTES = 0.3, 0.8, 15
# Blind guesses among twelve cities are right for 6 of the 72 parcels on average, and for at most 12 in 99% of trials.
MOST_WITHHELD = 12 / 72


def run(file: str, seed: int, storage: Path) -> dict:
    """Returns the job's final status."""
    command = [FINETUNE, "run", EXAMPLE / file, "--set", f"training.seed={seed}", "--storage", storage, "-o", "json"]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    if ended.returncode:
        sys.exit(f"{file} failed with seed {seed}:\n{ended.stderr[-5000:]}")
    return json.loads(ended.stdout)


def rewards_of(status: dict) -> tuple[float, float]:
    """Before the first step and after the last. GRPO's evaluation loss is the reward, negated."""
    return 0 - status["evaluation"]["baseline"]["loss"], 0 - status["evaluation"]["loss"]


def measure(seed: int, storage: Path) -> bool:
    """Prints the seed's row, and returns whether it meets the targets."""
    began = time.monotonic()
    run("1-sft.yaml", seed, storage)
    before, after = rewards_of(run("2-grpo.yaml", seed, storage))
    minutes = (time.monotonic() - began) / 60
    withheld = max(rewards_of(run("3-control.yaml", seed, storage)))
    print(f"| {seed} | {before:.2f} | {after:.2f} | {withheld:.2f} | {minutes:.1f} |", flush=True)
    return before < MOST_BEFORE and after > LEAST_AFTER and withheld <= MOST_WITHHELD and minutes <= MOST_MINUTES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--storage", type=Path, help="a new folder that keeps the runs. Default: they are deleted")
    given = parser.parse_args()
    if given.storage and given.storage.exists():
        parser.error(f"{given.storage} exists, and a run that is already finished would take no time")
    print("| Seed | Before | After | Answer withheld | Minutes, sft and grpo |\n|---|---|---|---|---|")
    print(f"| Target | under {MOST_BEFORE} | over {LEAST_AFTER} | chance, 0.08 | at most {MOST_MINUTES} |", flush=True)
    with TemporaryDirectory() as scratch:
        storage = given.storage or Path(scratch)
        missed = [seed for seed in given.seeds if not measure(seed, storage / f"seed-{seed}")]
    if missed:
        sys.exit(f"These seeds missed a target: {', '.join(map(str, missed))}.")


if __name__ == "__main__":
    main()
