"""A two-node job on real kubelets that loses a pod every minute, and then a node.

python -m benchmarks.goodput [--minutes 10] [elastic] [fixed] [handover]
"""

import argparse
import random
import time
from datetime import datetime
from itertools import pairwise
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import psutil

from tests.support.cluster.fixtures import jailed_cluster
from tests.support.cluster_job import ClusterJob
from tests.support.models import chats, save_tiny_model, write_rows

KINDS = {
    "elastic": {"workers": {"nodes": 2, "minNodes": 1}},
    "fixed": {"workers": {"nodes": 2}},
    "handover": {"workers": {"nodes": 2}, "failurePolicy": {"handoverSeconds": 30}},
}
STAGES = (
    "Creating and scheduling the pod, and starting its container",
    "Importing the libraries, and finding the model",
    "Delivering the orders through the kubelets",
    "Loading the checkpoint, and the first step",
)


def next_step_after(metrics: list[dict], moment: float) -> float:
    """The seconds until a later attempt has finished a step."""
    attempt = max(line["attempt"] for line in metrics if line["time"] <= moment)
    return min(line["time"] for line in metrics if line["attempt"] > attempt) - moment


def pause_after(metrics: list[dict], moment: float) -> float:
    """The seconds between the last step of the attempt that ran at this moment and the next attempt's first."""
    attempt = max(line["attempt"] for line in metrics if line["time"] <= moment)
    return next_step_after(metrics, max(line["time"] for line in metrics if line["attempt"] == attempt))


def started_at(process: psutil.Process) -> float:
    # psutil's boot time is in whole seconds.
    return process.create_time() - psutil.boot_time() + time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def stages_of_replacement(job: ClusterJob, slot: int, evicted_at: float) -> list[float]:
    """The seconds that each of STAGES took, for the pod that now has this slot."""
    pod = job.members[slot]
    (ready,) = (line for line in job.kubectl("logs", "--timestamps", pod).stdout.splitlines() if "Ready for" in line)
    moments = [
        evicted_at,
        started_at(job.process(pod, "agent")),
        datetime.fromisoformat(ready.split()[0]).timestamp(),
        max(started_at(job.process(member, f"rank-{rank}")) for rank, member in enumerate(job.members)),
        evicted_at + next_step_after(job.metrics, evicted_at),
    ]
    return [later - earlier for earlier, later in pairwise(moments)]


def measure(job: ClusterJob, kind: str, minutes: int) -> tuple[str, list[list[float]]]:
    job.apply(training={"maxSteps": 10**6, "batchSize": 60}, **KINDS[kind])
    job.wait_until(phase="Running", worldSize=2)
    began, draw, evictions, stages = time.time(), random.Random(0), [], []
    for minute in range(minutes):
        time.sleep(max(0, began + 60 * minute + 5 - time.time()))
        victim = job.members[slot := draw.randrange(2)]
        evictions.append(time.time())
        job.cluster.evict(victim, job.namespace)
        if kind == "fixed":
            # Watching the replacement start would take a core from it.
            time.sleep(45)
            stages.append(stages_of_replacement(job, slot, evictions[-1]))
    time.sleep(max(0, began + 60 * minutes - time.time()))
    status, metrics = job.wait_until(phase="Running", worldSize=2), job.metrics
    assert [line["step"] for line in metrics] == list(range(1, len(metrics) + 1))
    # From the run folder, as a check on the figure in the status.
    kept = sum(line["seconds"] for line in metrics) / (metrics[-1]["time"] - metrics[0]["time"] + metrics[0]["seconds"])

    node = job.node_of(job.members[0])
    assert node != job.node_of(job.members[1])
    job.cluster.move_operator_off(node)
    with job.cluster.nodes[node].disconnected():
        cut_at = time.time()
        after = job.wait_until(phase="Running", attempt=status["attempt"] + 1)
    cells = (
        f"{status['goodput']:.1%} ({kept:.1%})",
        status["preemptions"],
        f"{median(line['seconds'] for line in metrics):.2f} s",
        f"{median(pause_after(metrics, moment) for moment in evictions):.1f} s",
        f"{next_step_after(job.metrics, cut_at):.1f} s",
        after["lostSteps"],
    )
    return " | ".join(map(str, cells)), stages


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=" or ".join(KINDS))
    arguments = parser.parse_args()
    print("| Job | Goodput (by the metrics) | Evictions | Step | Pause for an eviction | Lost node | Lost steps |")
    print("|---" * 7 + "|")
    stages = []
    for kind in arguments.kinds or KINDS:
        with TemporaryDirectory() as scratch, jailed_cluster(Path(scratch)) as cluster:
            cluster.install_operator()
            job = ClusterJob(cluster)
            job.claim.put(save_tiny_model(Path(scratch, "model")), "base")
            job.claim.put(write_rows(Path(scratch, "rows.jsonl"), chats(600)), "chats.jsonl")
            cells, measured = measure(job, kind, arguments.minutes)
            print(f"| {kind} | {cells} |", flush=True)
            stages += measured
    if stages:
        print("\n| After an eviction at a fixed size | Median |\n|---|---|")
        for name, seconds in zip(STAGES, zip(*stages, strict=True), strict=True):
            print(f"| {name} | {median(seconds):.2f} s |")


if __name__ == "__main__":
    main()
