"""A two-node job on real kubelets that loses a pod every minute, and then a node.

python -m benchmarks.goodput [--minutes 10] [elastic] [fixed]
"""

import argparse
import random
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.support.cluster.fixtures import jailed_cluster
from tests.support.cluster_job import ClusterJob
from tests.support.models import chats, save_tiny_model, write_rows

KINDS = {"elastic": {"nodes": 2, "minNodes": 1}, "fixed": {"nodes": 2}}


def next_step_after(metrics: list[dict], moment: float) -> float:
    """The seconds until a later attempt has finished a step."""
    attempt = max(line["attempt"] for line in metrics if line["time"] <= moment)
    return min(line["time"] for line in metrics if line["attempt"] > attempt) - moment


def measure(job: ClusterJob, workers: dict, minutes: int) -> str:
    job.apply(training={"maxSteps": 10**6, "batchSize": 60}, workers=workers)
    job.wait_until(phase="Running", worldSize=2)
    began, draw, evictions = time.time(), random.Random(0), []
    for minute in range(minutes):
        time.sleep(max(0, began + 60 * minute + 5 - time.time()))
        victim = draw.choice(job.members)
        evictions.append(time.time())
        job.cluster.evict(victim, job.namespace)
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
    job.kubectl("wait", "--for=condition=Ready", f"node/{node}", "--timeout=120s")
    job.suspend()
    cells = (
        f"{status['goodput']:.1%} ({kept:.1%})",
        status["preemptions"],
        f"{median(line['seconds'] for line in metrics):.2f} s",
        f"{median(next_step_after(metrics, moment) for moment in evictions):.1f} s",
        f"{next_step_after(job.metrics, cut_at):.1f} s",
        after["lostSteps"],
    )
    return " | ".join(map(str, cells))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("kinds", nargs="*", metavar="KIND", help=" or ".join(KINDS))
    arguments = parser.parse_args()
    print("| Job | Goodput (by the metrics) | Evictions | Step | After an eviction | After a lost node | Lost steps |")
    print("|---" * 7 + "|")
    for kind in arguments.kinds or KINDS:
        with TemporaryDirectory() as scratch, jailed_cluster(Path(scratch)) as cluster:
            cluster.install_operator()
            job = ClusterJob(cluster)
            job.claim.put(save_tiny_model(Path(scratch, "model")), "base")
            job.claim.put(write_rows(Path(scratch, "rows.jsonl"), chats(600)), "chats.jsonl")
            print(f"| {kind} | {measure(job, KINDS[kind], arguments.minutes)} |", flush=True)


if __name__ == "__main__":
    main()
