"""Peak memory of a rank under each engine, through loading, a step, a save, a resume and the export.

python -m benchmarks.memory [--ranks 4] [--layers 12] [MODE ...]

On CPU, from each rank's peak resident memory, less that of the idle process that it was forked from.
"""

import argparse
import os
import re
import shutil
import threading
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from safetensors import safe_open

from finetune_api.messages import RunReport
from finetune_worker.agent.fork_server import warm_up
from tests.support.models import chats, save_tiny_model, write_rows
from tests.support.trial import Trial

PHASES = ("load", "step", "save", "resume", "export")
SHARDING_WEIGHTS = ("fsdp", "zero-3", "megatron-fsdp", "megatron-tensor", "megatron-pipeline")


def modes(ranks: int) -> dict[str, dict]:
    return {
        "ddp": {"type": "ddp"},
        "fsdp": {"type": "fsdp"},
        **{f"zero-{stage}": {"type": "deepspeed", "deepspeed": {"stage": stage}} for stage in (1, 2, 3)},
        "megatron-tensor": {"type": "megatron", "parallelism": {"tensor": ranks}},
        "megatron-pipeline": {"type": "megatron", "parallelism": {"pipeline": ranks}},
        "megatron-fsdp": {"type": "megatron-fsdp"},
    }


def processes(pattern: str) -> list[psutil.Process]:
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            found += [process] if re.fullmatch(pattern, process.name()) else []
    return found


class Peaks:
    """The kernel keeps each process's peak, so sampling can put one in the wrong phase but can hardly miss it."""

    def __init__(self) -> None:
        self.phase = "load"
        self.bytes: dict[str, int] = defaultdict(int)
        self._done = threading.Event()
        self._lock = threading.Lock()

    def __enter__(self) -> "Peaks":
        threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def enter(self, phase: str | None = None) -> None:
        with self._lock:
            phase = phase or self.phase
            for rank in processes(r"rank-\d+"):
                with suppress(OSError, TypeError):
                    peak = re.search(r"VmHWM:\s+(\d+) kB", Path(f"/proc/{rank.pid}/status").read_text())[1]
                    self.bytes[self.phase] = max(self.bytes[self.phase], int(peak) * 1024)
                    if phase != self.phase:
                        Path(f"/proc/{rank.pid}/clear_refs").write_text("5")
            self.phase = phase

    def _watch(self) -> None:
        while not self._done.wait(0.05):
            self.enter()


def measure(trial: Trial, ranks: int) -> dict[str, int]:
    """Two steps and a stop. Then a resume, two more steps, one of them beside a save, and the export."""
    asked_to_stop = False

    def follow_first(report: RunReport) -> None:
        nonlocal asked_to_stop
        step = report.progress.step if report.progress else None
        peaks.enter("load" if step is None else "step" if step < 2 else "save")
        if step and not asked_to_stop:
            processes("rank-0")[0].terminate()
            asked_to_stop = True

    def follow_second(report: RunReport) -> None:
        peaks.enter("export" if report.stage == "Exporting" else "save" if report.resumption else "resume")

    with Peaks() as peaks:
        stopped = trial.attempt(ranks, on_report=follow_first)
        assert stopped.outcome.kind == "Stopped", stopped.outcome
        finished = trial.attempt(ranks, on_report=follow_second, checkpoint={"everySteps": 1, "keep": 1})
        assert finished.outcome.kind == "Succeeded", finished.outcome
    return peaks.bytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("modes", nargs="*", metavar="MODE", help=f"any of {', '.join(modes(1))}")
    arguments = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    warm_up()

    with TemporaryDirectory() as scratch:
        sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_attention_heads": 16, "num_key_value_heads": 4}
        sizes |= {"head_dim": 64, "vocab_size": 32000, "num_hidden_layers": arguments.layers, "initializer_range": 0.02}
        model = save_tiny_model(Path(scratch, "model"), **sizes)
        rows = write_rows(Path(scratch, "rows.jsonl"), chats(64))
        with safe_open(model / "model.safetensors", "pt") as file:
            parameters = sum(file.get_tensor(key).numel() for key in file.offset_keys())
        print(f"A Llama of {parameters / 1e6:.0f}M parameters in fp32 at {arguments.ranks} ranks. MiB above idle.\n")
        print(f"| Mode | {' | '.join(PHASES)} | Peak, of ddp's |\n|{'---|' * (len(PHASES) + 2)}")

        highest = {}
        for mode in dict.fromkeys(["ddp", *(arguments.modes or SHARDING_WEIGHTS)]):
            training = {"maxSteps": 4, "batchSize": arguments.ranks}
            strategy = {**modes(arguments.ranks)[mode], "microBatchTokens": 128}
            trial = Trial(Path(scratch, mode), model, rows, strategy=strategy, training=training)
            peaks = measure(trial, arguments.ranks)
            shutil.rmtree(trial.storage)
            idle = processes("rank-factory")[0].memory_info().rss
            highest[mode] = max(peaks.values()) - idle
            cells = " | ".join(f"{(peaks[phase] - idle) / 2**20:.0f}" for phase in PHASES)
            print(f"| {mode} | {cells} | {highest[mode] / highest['ddp']:.0%} |", flush=True)


if __name__ == "__main__":
    main()
