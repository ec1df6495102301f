"""From a killed rank to the end of the next step: `finetune run` beside torchrun's restarts with TRL.

python -m benchmarks.recovery [--kills 5] [--engine ddp]
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.support.command import Command
from tests.support.models import chats, save_tiny_model, write_rows
from tests.support.waiting import wait_for

SAVE_STEPS = 10


def steps_of(log: Path, attempt: int) -> list[dict]:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [line for line in map(json.loads, lines) if line["attempt"] == attempt]


def recoveries(log: Path, kill: Callable[[], None], kills: int) -> list[float]:
    def is_between_saves(attempt: int) -> bool:
        steps = steps_of(log, attempt)
        return len(steps) > SAVE_STEPS and 2 <= steps[-1]["step"] % SAVE_STEPS <= 5

    seconds = []
    for attempt in range(1, kills + 1):
        wait_for(lambda attempt=attempt: is_between_saves(attempt), "a checkpoint", 300, 0.02)
        killed_at = time.time()
        kill()
        first, *_ = wait_for(lambda attempt=attempt: steps_of(log, attempt + 1), "the next step", 300, 0.1)
        seconds.append(first["time"] - killed_at)
    return seconds


def ours(folder: Path, model: Path, rows: Path, engine: str, kills: int) -> list[float]:
    spec = {"training": {"maxSteps": 10**6, "batchSize": 6}, "checkpoint": {"everySteps": SAVE_STEPS}}
    command = Command(folder, model, rows, strategy={"type": engine}, workers={"nodes": 2}, **spec).start()
    try:
        return recoveries(command.run_folder / "metrics.jsonl", lambda: command.processes("rank-1")[0].kill(), kills)
    finally:
        command.kill()


def peer(folder: Path, model: Path, rows: Path, kills: int) -> list[float]:
    folder.mkdir()
    torchrun = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", f"--max-restarts={kills}")
    meeting = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")
    # With the agent's store shared, restarted gloo ranks read the dead ranks' addresses.
    environment = os.environ | {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def kill() -> None:
        os.kill(int((folder / "rank-1.pid").read_text()), signal.SIGKILL)

    command = [*torchrun, *meeting, "-m", "benchmarks.recovery_peer", model, rows, folder]
    with (folder / "log").open("w") as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as run:
        try:
            return recoveries(folder / "metrics.jsonl", kill, kills)
        except TimeoutError:
            sys.exit((folder / "log").read_text()[-5000:])
        finally:
            run.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=5)
    parser.add_argument("--engine", action="append", help="ddp and fsdp by default")
    arguments = parser.parse_args()
    os.environ.update(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    with TemporaryDirectory() as scratch:
        model, rows = save_tiny_model(Path(scratch, "model")), write_rows(Path(scratch, "rows.jsonl"), chats(60))
        times = {"torchrun and TRL": peer(Path(scratch, "peer"), model, rows, arguments.kills)}
        for engine in arguments.engine or ("ddp", "fsdp"):
            times[engine] = ours(Path(scratch, engine), model, rows, engine, arguments.kills)
    print("| | Median | Range | Of the peer's |\n|---|---|---|---|")
    for name, seconds in times.items():
        share = median(seconds) / median(times["torchrun and TRL"])
        print(f"| {name} | {median(seconds):.2f} s | {min(seconds):.2f} to {max(seconds):.2f} s | {share:.3f} |")


if __name__ == "__main__":
    main()
