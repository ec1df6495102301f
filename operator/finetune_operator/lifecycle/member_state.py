"""Combines a worker's observed state with its node agent's report, to tell what has become of an attempt's member."""

import math
from dataclasses import dataclass
from datetime import datetime
from signal import SIGTERM
from typing import Literal

from finetune_api.messages import WAITING_FOR_AGENT, WAITING_FOR_ROLLOUTS, Outcome, Report
from finetune_api.status import Cause
from finetune_operator.lifecycle.observed import DISK_PRESSURE, NODE_PRESSURE, ObservedState, Worker
from finetune_operator.lifecycle.out_of_memory import OUT_OF_MEMORY
from finetune_operator.lifecycle.roles import settings_of, title

# This reason is provisional. The kubelet signals a pod first, and only after the exit does it report that it evicted
# the pod for using too much of the node, which is a failure and not a preemption.
TERMINATED = "Terminated"
GPU_UNAVAILABLE = "GpuUnavailable"
_CAUSE_KINDS: dict[str, Literal["Invalid", "Waiting", "Failure"]] = {
    "Invalid": "Invalid",
    "Waiting": "Waiting",
    "Failed": "Failure",
}


@dataclass(frozen=True)
class MemberState:
    """The state of one worker as a member of the current attempt."""

    name: str
    worker: Worker | None
    # A report about an earlier attempt is left out.
    report: Report | None
    shutdown_cause: Cause | None
    # The worker is deleted, has exited, has lost its node or is past its grace period.
    is_gone: bool
    # The node agent has neither reported nor been found unreachable, as happens just after the operator starts.
    not_yet_polled: bool

    @classmethod
    def of(cls, name: str, attempt: int, observed: ObservedState, now: datetime) -> "MemberState":
        worker, report = observed.workers.get(name), observed.reports.get(name)
        is_gone = (
            not worker
            or worker.state == "exited"
            or worker.is_lost
            or bool(worker.deletion_timestamp and now >= worker.deletion_timestamp)
        )
        not_yet_polled = not is_gone and not report and not (worker and worker.blocker)
        current = report if report and report.attempt == attempt else None
        return cls(name, worker, current, shutdown_cause(name, observed), is_gone, not_yet_polled)

    @property
    def outcome(self) -> Outcome | None:
        return self.report.outcome if self.report else None

    @property
    def name_and_node(self) -> str:
        return self.worker.name_and_node if self.worker else self.name

    @property
    def has_ended(self) -> bool:
        """Whether the member's part in the attempt is over and nothing more will be learnt about its cause."""
        is_provisional = self.shutdown_cause is not None and self.shutdown_cause.reason == TERMINATED
        return self.is_gone or (self.outcome is not None and not is_provisional)

    @property
    def broke_process_group(self) -> bool:
        """Whether the member left without stopping in step with the others, who then have to abort."""
        return self.outcome.kind not in ("Stopped", "Succeeded") if self.outcome else self.is_gone

    @property
    def lacks_gpus(self) -> bool:
        return self.outcome is not None and self.outcome.reason == GPU_UNAVAILABLE

    @property
    def causes(self) -> list[Cause]:
        """The causes that this member gives for ending the attempt."""
        # A member that has succeeded may go without harm, since only the leader's export remains.
        if self.outcome and self.outcome.kind == "Succeeded":
            return []
        # A wait for storage counts as a cause, so that the peers which timed out on it do not make it a hang.
        waiting = self.report.run.waiting if self.report and self.outcome else None
        outcomes = (self.outcome, None if waiting and is_wait_for_episodes(waiting) else waiting)
        reported = [
            self.failure(cause.reason, cause.message) if cause.kind == "Failure" else cause
            for cause in filter(None, map(reported_cause, outcomes))
        ]
        return [self.shutdown_cause, *reported] if self.shutdown_cause else reported

    def failure(self, reason: str, message: str) -> Cause:
        """Returns a failure whose message names this member and its node."""
        return Cause(kind="Failure", reason=reason, message=f"{message} Its worker is {self.name_and_node}.")


def reported_cause(outcome: Outcome | None) -> Cause | None:
    if not outcome or outcome.kind not in _CAUSE_KINDS:
        return None
    return Cause(kind=_CAUSE_KINDS[outcome.kind], reason=outcome.reason, message=outcome.message)


def is_wait_for_episodes(waiting: Outcome) -> bool:
    """Such a wait is no fault of the attempt's, and so never explains its end."""
    return waiting.reason in (WAITING_FOR_AGENT, WAITING_FOR_ROLLOUTS)


def shutdown_cause(name: str, observed: ObservedState) -> Cause | None:
    """Returns why the named worker is gone or is shutting down, or None if it is neither."""
    worker, report = observed.workers.get(name), observed.reports.get(name)
    if worker and worker.disruption:
        return _with_disk_advice(name, worker.disruption, report)
    if worker and worker.is_lost:
        message = f"{title(name)} lost its node: {worker.node} is down or cut off."
        return Cause(kind="Preemption", reason="NodeLost", message=message)
    if not worker or worker.deletion_timestamp:
        return Cause(kind="Preemption", reason="Preempted", message=f"{title(name)} was deleted.")
    # The exit code counts too, because a node agent that is terminated while it starts leaves no report.
    if (report and report.terminating) or worker.exit_code == 128 + SIGTERM:
        return Cause(kind="Preemption", reason=TERMINATED, message=f"{title(name)} was told to terminate.")
    if worker.state == "exited":
        reason = OUT_OF_MEMORY if worker.oom_killed else "WorkerExited"
        return Cause(kind="Failure", reason=reason, message=f"{title(name)} {worker.exit_description}.")
    return None


def is_node_pressure(cause: Cause) -> bool:
    return cause.reason in (DISK_PRESSURE, NODE_PRESSURE)


def _with_disk_advice(name: str, cause: Cause, report: Report | None) -> Cause:
    is_over_own_limit = cause.reason == "Evicted" and ("ephemeral" in cause.message or "EmptyDir" in cause.message)
    if cause.reason != DISK_PRESSURE and not is_over_own_limit:
        return cause
    size = report.run.download_mebibytes if report else None
    need = f"The model's files need about {math.ceil(size / 1024)}Gi" if size else "Downloaded models are kept"
    advice = (
        f"{need} on the node's disk. Request room for that as ephemeral-storage in {settings_of(name)}.resources, "
        "or keep the model on a claim, with model.path or the chart's worker.modelCache."
    )
    return cause.model_copy(update={"message": f"{cause.message} {advice}"})


def is_ready(name: str, observed: ObservedState) -> bool:
    """Whether the named worker could join an attempt now."""
    worker, report = observed.workers.get(name), observed.reports.get(name)
    if not worker or not report:
        return False
    return worker.state == "running" and report.prepared and not worker.blocker and not shutdown_cause(name, observed)
