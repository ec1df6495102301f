"""The observed state of a job's workers, in terms that fit both pods and local processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from typing import Literal

from finetune_api.gpus import Gpus
from finetune_api.job import FineTuneJob
from finetune_api.messages import AGENT_PORT, Report, RolloutServer
from finetune_api.status import Cause

UNREACHABLE = "AgentUnreachable"
CHANGE_REFUSED = "PodChangeRefused"
QUOTA_EXCEEDED = "QuotaExceeded"
QUEUED = "Queued"
DISK_PRESSURE = "DiskPressure"
NODE_PRESSURE = "NodePressure"
# A node agent gets this long for its first answer, however short the hang timeout is.
_STARTING_SECONDS = 300


@dataclass(frozen=True)
class Worker:
    """The observed state of one pod, or of one local process that stands in for a pod."""

    name: str
    state: Literal["pending", "running", "exited"]
    address: str | None = None
    node: str | None = None
    # The node controller has stopped getting heartbeats from the worker's node.
    node_not_ready: bool = False
    created_at: datetime | None = None
    # The pod got its node, and with it its GPUs, at the first of these times. Its last container ended at the second.
    scheduled_at: datetime | None = None
    finished_at: datetime | None = None
    # The pod requests these GPUs, after the chart's defaults and any admission webhook. None means the job's request.
    gpus: Gpus | None = None
    # The pod's node affinity keeps it off these nodes.
    excluded_nodes: tuple[str, ...] = ()
    # The worker's current assignment has this order and this attempt number.
    assigned: tuple[str, int] = ("wait", 0)
    # A pod that is being deleted has a deletionTimestamp, which is the end of its grace period.
    deletion_timestamp: datetime | None = None
    # The cluster evicted, preempted or rejected the pod for this cause.
    disruption: Cause | None = None
    # This cause keeps the worker from running or from being reached.
    blocker: Cause | None = None
    # The exit code follows the shell's convention, in which a signal gives 128 plus its number.
    exit_code: int | None = None
    # This text completes the sentence "Worker NAME …".
    exit_description: str = "exited"
    oom_killed: bool = False
    # Another container still runs in the pod, which keeps the pod's GPUs allocated.
    has_sidecar: bool = False
    # The operator has put the pod in this Kueue pod group.
    pod_group: str | None = None
    # Kueue's finalizer keeps the pod until it is replaced or its group's Workload is deleted.
    has_kueue_finalizer: bool = False
    # Kueue still counts the pod towards its group's size, so it would delete a replacement as an excess pod.
    counts_in_pod_group: bool = True
    agent_port: int = AGENT_PORT
    # The worker's current assignment lists these rollout pods, as only a leader's does.
    assigned_servers: list[RolloutServer] | None = None
    # A rollout pod's sampler has a container of its own, which has ended for this cause.
    sampler_exit: Cause | None = None

    def address_with(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in str(self.address) else f"{self.address}:{port}"

    @property
    def is_unreachable(self) -> bool:
        return self.blocker is not None and self.blocker.reason == UNREACHABLE

    @property
    def is_lost(self) -> bool:
        # Either sign alone may be a fault of the control plane, while the ranks keep training.
        return self.node_not_ready and self.is_unreachable

    @property
    def name_and_node(self) -> str:
        return f"{self.name} on {self.node}" if self.node else self.name


@dataclass(frozen=True)
class ObservedState:
    """Everything that a backend has observed about one job at the start of a reconcile."""

    # A worker that is missing from this mapping is known not to exist.
    workers: Mapping[str, Worker]
    # Each node agent's latest report is kept by worker name, even after the worker has gone.
    reports: Mapping[str, Report] = field(default_factory=dict)
    # This cause keeps workers from being created or changed, for example a refusal by the API server.
    blocker: Cause | None = None
    default_image: str | None = None
    # This is a digest of what the chart, besides the image, would now put into a pod of this job.
    chart_defaults: str | None = None
    # These are the same settings in full, for `status.platform`.
    platform: str | None = None
    # While this cause holds, the job should have no workers between attempts.
    unmet_precondition: Cause | None = None
    # Only the cluster backend can look up another job. A local run finds model.fromJob's run folder by its name.
    can_look_up_jobs: bool = False
    # model.fromJob names this job. It is None if it does not exist or is already recorded in the status.
    parent_job: FineTuneJob | None = None
    # This is the same for continueFrom.job.
    continued_job: FineTuneJob | None = None
    # Another job names this one as its parent and has not yet recorded its run folder.
    has_waiting_dependents: bool = False
    # A job may hold some nodes, but too few to train, for this long.
    gang_timeout: timedelta = timedelta(minutes=5)
    # These node agents have not answered for so many seconds. Only time counts in which the operator's own network was
    # not the cause: the node agent's host accepted connections, or another of the job's node agents answered.
    silences: Mapping[str, float] = field(default_factory=dict)
    # The chart would now give this image to a container of vLLM.
    vllm_image: str | None = None

    def is_silent(self, name: str, job: FineTuneJob, longer_by: float = 0) -> bool:
        """Whether the worker has been frozen or cut off for the hang timeout, which its node agent cannot report."""
        timeout = max(job.spec.failure_policy.hang_timeout_seconds, 0 if name in self.reports else _STARTING_SECONDS)
        return self.silences.get(name, 0) >= timeout + longer_by

    def blocker_of(self, name: str) -> Cause | None:
        """Returns what keeps the named worker from running or, if it does not exist, from being created."""
        return self.workers[name].blocker if name in self.workers else self.blocker
