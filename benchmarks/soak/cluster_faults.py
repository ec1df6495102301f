"""The faults that strike a two-node job on the kubelets. Those of a node or of the operator also hit the other jobs."""

import random
import signal
import threading
import time
from contextlib import suppress

import psutil

from tests.support.cluster.errors import CommandError
from tests.support.cluster_job import ClusterJob
from tests.support.trial import read_metrics
from tests.support.waiting import wait_for

SAVE_STEPS = 2
# With how often each is drawn. Those that keep the pods cost the least.
FAULTS = {
    "rank killed": 26,
    "rank terminated": 12,
    "rank killed again in the recovery": 8,
    "rank frozen": 3,
    "newest checkpoint damaged": 4,
    "rank-factory killed": 2,
    "agent killed": 2,
    "pod evicted": 12,
    "pod deleted by force": 3,
    "pod frozen briefly": 5,
    "pod frozen": 2,
    "node disconnected briefly": 6,
    "node disconnected": 2,
    "node frozen briefly": 5,
    "node frozen": 2,
    "operator killed in a recovery": 6,
}
SIGNALS = {"killed": signal.SIGKILL, "terminated": signal.SIGTERM, "frozen": signal.SIGSTOP}
# The cluster takes a node for lost after 20 s. A job has to ride a brief fault out, or recover from it.
BRIEF_SECONDS, LONG_SECONDS = (0.5, 5), (25, 35)
# With two nodes, one such fault at a time leaves a cluster that can recover.
_CLUSTER_WIDE = threading.Lock()


class StruckJob:
    def __init__(self, job: ClusterJob, draw: random.Random) -> None:
        self.job, self._draw, self._jail = job, draw, job.cluster.jail
        self.faults: list[str] = []
        self.run_folder = job.storage / job.name
        self._struck_writer, self._struck_at = 0, 0.0

    def strike(self, fault: str) -> None:
        """Waits for the job to recover from the fault before, and then strikes it at a random moment."""
        rank, delay, length = self._draw.randrange(2), self._draw.uniform(0, 0.7), self._draw.random()
        shortest, longest = BRIEF_SECONDS if fault.endswith("briefly") else LONG_SECONDS

        def has_struck() -> bool:
            self.wait_for_recovery()
            # An edit makes the job forget its bad nodes. Otherwise it would soon keep off both.
            self.job.patch(ttlSecondsAfterFinished=10**6 + len(self.faults))
            time.sleep(delay)
            # Another job's fault may take the victim first.
            with suppress(psutil.NoSuchProcess, CommandError, LookupError, FileNotFoundError):
                writer = self._tail(1)[0]["writer"]
                self._strike(fault, self.job.members, rank, shortest + length * (longest - shortest))
                self._struck_writer, self._struck_at = 0 if self.may_go_on_after(fault) else writer, time.time()
                return True
            return False

        wait_for(has_struck, f"a chance for the fault: {fault}", 600, 1)
        self.faults.append(fault)

    def suspend(self) -> None:
        """Suspends the job while it trains. Another job's fault to a node would cost it the save of its last step."""
        with _CLUSTER_WIDE:
            self._struck_at = time.time()
            self.wait_for_recovery()
            self.job.suspend()

    def may_go_on_after(self, fault: str) -> bool:
        """Whether the attempt may survive the fault."""
        return fault.endswith("briefly") or fault.startswith("node")

    def wait_for_recovery(self) -> None:
        def has_recovered() -> bool:
            lines = self._tail(SAVE_STEPS + 1)
            is_one_attempt = len(lines) > SAVE_STEPS and lines[0]["writer"] == lines[-1]["writer"]
            return is_one_attempt and lines[0]["writer"] > self._struck_writer and lines[-1]["time"] > self._struck_at

        for _ in range(20):
            with suppress(TimeoutError):
                wait_for(has_recovered, "the job to recover", 15)
                return
            if self.job.status["phase"] == "Failed":
                break
        raise AssertionError(f"No recovery after {self.faults[-3:]}: {self.job.status}")

    def _strike(self, fault: str, members: list[str], rank: int, seconds: float) -> None:
        job, pod = self.job, members[rank]
        match fault.split():
            case ["rank", how]:
                self._process(pod, f"rank-{rank}").send_signal(SIGNALS[how])
            case ["rank", "killed", "again", *_]:
                (first := self._process(pod, f"rank-{rank}")).kill()
                wait_for(lambda: not first.is_running(), "the rank to go")
                # The pod has no next rank if it is replaced instead.
                with suppress(TimeoutError, psutil.NoSuchProcess):
                    second = wait_for(lambda: self._named(pod, f"rank-{rank}"), "the next rank", 15, 0.3)[0]
                    time.sleep(seconds % 0.5)
                    second.kill()
            case ["rank-factory" | "agent" as name, "killed"]:
                self._process(pod, name).kill()
            case ["newest", *_]:
                for process in [self._process(member, f"rank-{number}") for number, member in enumerate(members)]:
                    process.kill()
                newest = max(self.run_folder.glob("checkpoints/*/manifest.json")).parent
                path = min(newest.glob("*.safetensors"))
                path.write_bytes(path.read_bytes()[:-1] + b"?!")
            case ["pod", "evicted"]:
                job.cluster.evict(pod, job.namespace)
            case ["pod", "deleted", *_]:
                job.kubectl("delete", "pod", pod, "--force", "--grace-period=0")
            case ["pod", "frozen", *briefly]:
                if not job.signal(pod, signal.SIGSTOP):
                    raise LookupError(pod)
                if briefly:
                    time.sleep(seconds)
                    job.signal(pod, signal.SIGCONT)
            case _:
                self._strike_cluster(fault, pod, rank, seconds)

    def _strike_cluster(self, fault: str, pod: str, rank: int, seconds: float) -> None:
        job = self.job
        match fault.split():
            case ["node", how, *_]:
                with _CLUSTER_WIDE, getattr(job.cluster.nodes[job.node_of(pod)], how)():
                    time.sleep(seconds)
            case ["operator", *_]:
                with _CLUSTER_WIDE:
                    leader = job.cluster.leading_operator
                    operator = self._process(leader or "")
                    self._process(pod, f"rank-{rank}").kill()
                    time.sleep(seconds % 1)
                    operator.kill()
                    # The pod is replaced, since the kubelet would back off longer and longer before restarting it.
                    job.cluster.kubectl("delete", "pod", leader, "--force", namespace=job.cluster.operator_namespace)

    def _named(self, pod: str, name: str | None = None) -> list[psutil.Process]:
        return [process for process in self._jail.processes_of(pod) if name in (None, process.name())]

    def _process(self, pod: str, name: str | None = None) -> psutil.Process:
        return self._named(pod, name)[0]

    def _tail(self, count: int) -> list[dict]:
        with suppress(FileNotFoundError):
            return read_metrics("\n".join((self.run_folder / "metrics.jsonl").read_text().split("\n")[-count - 1 : -1]))
        return []
