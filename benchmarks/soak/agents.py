"""The soak of an agent on rollout pods. Its tokens depend on the moment, so its log is checked, not its losses."""

import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.soak.cluster_faults import SAVE_STEPS, StruckJob
from tests.support.cluster_job import ClusterJob
from tests.support.logged_agent import GENERATIONS, AgentLog, agent_spec, process_that_logged, write_tasks
from tests.support.waiting import wait_for

# With how often each is drawn.
FAULTS = {
    "rank killed": 4,
    "pod evicted": 1,
    "operator killed in a recovery": 1,
    "episode's process killed": 4,
    "rollout pod killed": 2,
    "rollout pod evicted": 1,
    "rollout pod frozen": 1,
    "rollout pod killed, and the operator": 1,
}
_ROWS_PER_STEP, _TASKS = 2, 20_000
# Most of a step's time is spent in an episode's wait, so that is where most faults fall.
_WAIT_SECONDS = 2


class StruckAgentJob(StruckJob):
    def __init__(self, job: ClusterJob, draw: random.Random) -> None:
        super().__init__(job, draw)
        self.log = AgentLog(job.storage, self.run_folder)

    def may_go_on_after(self, fault: str) -> bool:
        return fault.startswith(("episode", "rollout"))

    def _strike(self, fault: str, members: list[str], rank: int, seconds: float) -> None:
        job = self.job
        self.log.stored()
        match fault.split():
            case ["episode's", *_]:
                count = len(self.log.lines("waiting"))
                line = wait_for(lambda: self.log.lines("waiting")[count:], "an episode to wait", 300)[0]
                process_that_logged(line, self._jail.processes_of(members[0])).kill()
            case ["rollout", "pod", "evicted"]:
                job.cluster.evict(job.rollout_pods[rank], job.namespace)
            case ["rollout", "pod", how, *operator]:
                if not job.signal(job.rollout_pods[rank], signal.SIGSTOP if how == "frozen" else signal.SIGKILL):
                    raise LookupError(fault)
                if operator:
                    job.cluster.kill_leading_operator()
            case _:
                super()._strike(fault, members, rank, seconds)


def soak(cluster, scratch: Path, count: int, seed: int) -> list[str]:
    """Prints the job's figures, and returns its faults. Each kind comes once before any comes again."""
    job, draw = ClusterJob(cluster), random.Random(f"{seed} agent")
    job.claim.put(scratch / "model", "base")
    job.claim.put(write_tasks(scratch / "tasks.jsonl", _TASKS), "chats.jsonl")
    job.apply(
        **agent_spec("/storage", holds=False, seconds=_WAIT_SECONDS),
        training={"maxSteps": _TASKS // _ROWS_PER_STEP, "batchSize": _ROWS_PER_STEP, "learningRate": 1e-4},
        workers={"nodes": 2},
        rollouts={"replicas": 2, "concurrency": _ROWS_PER_STEP * GENERATIONS},
        checkpoint={"everySteps": 2 * SAVE_STEPS},
        failurePolicy={"hangTimeoutSeconds": 60, "gracePeriodSeconds": 20, "maxFailures": 10},
    )
    struck = StruckAgentJob(job, draw)
    faults = draw.sample(list(FAULTS), len(FAULTS)) + draw.choices(list(FAULTS), list(FAULTS.values()), k=count)
    for number, fault in enumerate(faults[:count], start=1):
        struck.strike(fault)
        print(f"{time.strftime('%X')} agent {number}: {fault}", file=sys.stderr, flush=True)
    struck.wait_for_recovery()
    print(_checked_figures(struck, job.suspend()), flush=True)
    cluster.delete_namespace(job.namespace)
    return struck.faults


def _checked_figures(struck: StruckAgentJob, status: dict) -> str:
    metrics, steps = struck.job.metrics, status["checkpoint"]["step"]
    assert [line["step"] for line in metrics] == list(range(1, steps + 1))
    struck.log.assert_none_ran_again()
    failed = sum(line["failedEpisodes"] for line in metrics)
    assert failed <= struck.faults.count("episode's process killed"), "Another fault has cost an episode."
    runs = Counter(struck.log.runs())
    return (
        f"The agent's job met {len(struck.faults)} faults in {steps} steps and {status['attempt']} attempts, and "
        f"replaced {status['rollouts']['restarts']} rollout pods. Of {len(runs)} episodes, {failed} failed and "
        f"{sum(times > 1 for times in runs.values())} were interrupted and ran again. None ran after it was stored."
    )
