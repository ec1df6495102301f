"""The soak under `finetune run`, whose processes it kills, terminates and freezes."""

import random
import signal
import sys
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from tests.support.cluster_job import curve
from tests.support.command import Command, is_alive
from tests.support.models import chats, save_tiny_model, write_rows
from tests.support.trial import read_metrics
from tests.support.waiting import wait_for

STEPS_PER_FAULT, SAVE_STEPS = 40, 4
# With how often each is drawn.
FAULTS = {
    "rank killed": 8,
    "rank killed again in the recovery": 3,
    "rank terminated": 3,
    "rank frozen": 1,
    "rank factory killed": 1,
    "agent killed": 1,
    "agent terminated": 1,
    "command killed": 1,
    "command terminated": 1,
    "newest checkpoint damaged": 1,
}
SIGNALS = {"killed": signal.SIGKILL, "terminated": signal.SIGTERM, "frozen": signal.SIGSTOP}


class Soak:
    def __init__(self, command: Command, nodes: int, draw: random.Random) -> None:
        self._command, self._nodes, self._draw = command, nodes, draw
        self._struck_writer = 0

    def strike(self, fault: str) -> None:
        rank, node = f"rank-{self._draw.randrange(self._nodes)}", self._draw.randrange(self._nodes)
        delay = self._draw.uniform(0, 0.15)
        self._wait_for_steps(3 * SAVE_STEPS if "damaged" in fault else SAVE_STEPS + 2)
        time.sleep(delay)
        command = self._command
        match fault.split():
            case ["rank", how]:
                command.processes(rank)[0].send_signal(SIGNALS[how])
            case ["rank", "killed", "again", *_]:
                (first := command.processes(rank)[0]).kill()
                second = wait_for(lambda: set(command.processes(rank)) - {first}, "the next rank", 120, 0.01).pop()
                time.sleep(delay)
                with suppress(psutil.NoSuchProcess):
                    second.kill()
                self._struck_writer = self._last_writer()
            case ["rank", "factory", how] | ["agent", how]:
                command.processes("agent" if fault.startswith("agent") else "rank-factory")[node].send_signal(
                    SIGNALS[how]
                )
            case ["command", how]:
                self._restart(SIGNALS[how])
            case _:
                self._restart(signal.SIGKILL, meanwhile=self._damage)

    def _restart(self, number: int, meanwhile=lambda: None) -> None:
        workers = self._command.processes()
        self._command.process.send_signal(number)
        assert self._command.wait() in (-number, 128 + number), self._command.stderr
        wait_for(lambda: not any(map(is_alive, workers)), "the workers to go")
        meanwhile()
        self._command.start()

    def _damage(self) -> None:
        newest = max(self._command.run_folder.glob("checkpoints/*/manifest.json")).parent
        path = min(newest.glob("*.safetensors"))
        path.write_bytes(path.read_bytes()[:-1] + b"?!")

    def _last_writer(self) -> int:
        return max((line["writer"] for line in self._tail()), default=0)

    def _tail(self) -> list[dict]:
        with suppress(FileNotFoundError):
            return read_metrics("\n".join((self._command.run_folder / "metrics.jsonl").read_text().split("\n")[-20:-1]))
        return []

    def _wait_for_steps(self, count: int) -> None:
        def has_recovered() -> bool:
            assert self._command.process.poll() is None, f"The job ended too soon.\n{self._command.stderr[-3000:]}"
            writers = [line["writer"] for line in self._tail()[-count:]]
            return len(writers) == count and writers[0] == writers[-1] > self._struck_writer

        wait_for(has_recovered, "the job to recover", 300, 0.02)
        self._struck_writer = self._last_writer()


def soak(engine: str, nodes: int, count: int, seed: int) -> None:
    draw, began = random.Random(seed), time.monotonic()
    faults = draw.choices(list(FAULTS), list(FAULTS.values()), k=count)
    spec = {
        "training": {"maxSteps": STEPS_PER_FAULT * (count + 2), "batchSize": 5, "learningRate": 1e-3},
        "strategy": {"type": engine},
        "workers": {"nodes": nodes},
        "checkpoint": {"everySteps": SAVE_STEPS},
        "failurePolicy": {"hangTimeoutSeconds": 15, "maxFailures": 10},
    }
    with TemporaryDirectory() as scratch:
        model = save_tiny_model(Path(scratch, "model"), attention_dropout=0.1)
        rows = write_rows(Path(scratch, "rows.jsonl"), chats(203))
        struck, calm = (Command(Path(scratch, name), model, rows, **spec) for name in ("struck", "calm"))
        striker = Soak(struck.start(), nodes, draw)
        try:
            for number, fault in enumerate(faults, start=1):
                striker.strike(fault)
                print(f"{number}: {fault}", file=sys.stderr, flush=True)
            assert struck.wait() == 0, struck.stderr[-3000:]
            assert calm.start().wait() == 0, calm.stderr[-3000:]
        finally:
            struck.kill()
            calm.kill()
        weights = [(run.run_folder / "model/model.safetensors").read_bytes() for run in (struck, calm)]
        assert [line["step"] for line in struck.metrics] == [line["step"] for line in calm.metrics]
        assert curve(struck.metrics) == curve(calm.metrics), "The losses differ."
        assert weights[0] == weights[1], "The weights differ."
        steps, writers = len(calm.metrics), len(list((struck.run_folder / "writers").glob("*.json")))
    print(*(f"{count} x {fault}" for fault, count in Counter(faults).most_common()), sep="\n")
    print(f"{steps} steps in {writers} attempts and {time.monotonic() - began:.0f} s: losses and weights are the same.")
