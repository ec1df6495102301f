"""How long a checkpoint holds training up, beside a plain memory copy and a blocking torch.save of the same bytes.

python -m benchmarks.stall [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--saves 3]
"""

import argparse
import json
import os
import time
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from finetune_worker.agent.fork_server import warm_up
from tests.support.models import chats, write_rows
from tests.support.trial import Trial

# Far enough apart for one save to be written before the next begins.
SAVE_STEPS = 12


def timed(work: Callable[[], object], times: int) -> list[float]:
    seconds = []
    for _ in range(times):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--saves", type=int, default=3)
    arguments = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    warm_up()
    with TemporaryDirectory() as scratch:
        rows = write_rows(Path(scratch, "rows.jsonl"), chats(64))
        trial = Trial(Path(scratch, "runs"), None, rows, checkpoint={"everySteps": SAVE_STEPS, "keep": 1})
        trial.settings["model"] = {"name": arguments.model}
        trial.finish(training={"maxSteps": SAVE_STEPS * arguments.saves + 1, "batchSize": 1, "learningRate": 1e-5})
        # All that lies between the end of one step and the start of the next.
        pairs = [(saved, then) for saved, then in pairwise(trial.metrics) if saved["step"] % SAVE_STEPS == 0]
        times = {"A checkpoint": [then["time"] - then["seconds"] - saved["time"] for saved, then in pairs]}

        device = "cuda" if torch.cuda.is_available() else "cpu"
        tensors = json.loads((trial.checkpoints[-1] / "manifest.json").read_text())["tensors"]
        state = {name: torch.rand(tensor["shape"], device=device) for name, tensor in tensors.items()}
        source = torch.cat([tensor.view(-1) for tensor in state.values()])
        target = torch.zeros(source.shape, pin_memory=device == "cuda")
        times["A plain memory copy"] = timed(lambda: target.copy_(source), arguments.saves)
        times["A blocking `torch.save`"] = timed(lambda: torch.save(state, Path(scratch, "state.pt")), arguments.saves)
    print(f"{source.nbytes / 1e9:.2f} GB of state.\n\n| | Median | Longest | Of a copy |\n|---|---|---|---|")
    for name, seconds in times.items():
        share = median(seconds) / median(times["A plain memory copy"])
        print(f"| {name} | {median(seconds):.3f} s | {max(seconds):.3f} s | {share:.2f} |")


if __name__ == "__main__":
    main()
