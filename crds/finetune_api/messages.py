"""What the operator and a pod's node agent tell each other.

A node agent may outlive the operator's release, so a field may be added but never changed. `version` rises only for a
change that the other side cannot ignore.
"""

from typing import Any, Literal, Self

from pydantic import Field, model_validator

from finetune_api import GROUP
from finetune_api.base import Document
from finetune_api.status import DataCounts, Evaluated, Output, Progress, SavedCheckpoint

PROTOCOL_VERSION = 1
AGENT_PORT = 8471
ASSIGNMENT_ANNOTATION = f"{GROUP}/assignment"
# A report has to fit in a pod's termination message, which keeps 4 KiB.
MAX_MESSAGE_LENGTH = 1500
# An assignment has to fit in a pod's annotations, which take 256 KiB between them.
MAX_SPEC_BYTES = 200 * 2**10
MAX_NOTICES = 8
# With one of these reasons in `RunReport.waiting`, nothing is wrong with the attempt: it has no episodes to train on.
WAITING_FOR_AGENT, WAITING_FOR_ROLLOUTS = "WaitingForAgent", "WaitingForRollouts"
_LONGEST_TEXT, _LARGEST_COUNT = 2**13, 2**40


class RolloutServer(Document):
    """A rollout pod whose sampler is ready, or the process that stands in for one on a single machine."""

    # No name is used twice, so a new name means a server that has none of the policy's versions yet.
    name: str
    # These are host:port of the sampler, which has vLLM's routes, and of the pod's node agent.
    address: str
    agent_address: str


class Assignment(Document):
    """The operator's order to one node agent. Each is complete, so a node agent may miss any number of them."""

    version: int = PROTOCOL_VERSION
    order: Literal["wait", "run", "drain", "abort", "exit"]
    job_name: str
    job_uid: str
    namespace: str = "default"
    # The spec stays unparsed, since a node agent must obey `abort` even if the spec has a field that it does not know.
    spec: dict[str, Any] = {}
    attempt: int = 0
    node_rank: int = 0
    nodes: int = 1
    leader: str = ""
    run_id: str | None = None
    # This is the run folder of model.fromJob, as a path or a URI. If absent, that folder is beside this job's own.
    parent_folder: str | None = None
    # This is the same for continueFrom.job.
    continued_folder: str | None = None
    # If the job has saved a checkpoint, an empty run folder means lost data and not a fresh start.
    has_checkpoint: bool = False
    # `auto` has to step down this many times from its first choice, to leaner memory settings.
    step_downs: int = 0
    # An edit has started the failed job again this many times. Episodes that failed before that are tried again.
    revivals: int | None = None
    # The leader is sent this list anew whenever it changes, also within an attempt.
    rollout_servers: list[RolloutServer] | None = None


class Straggler(Document):
    """The rank that, of all on its node, the other ranks are most likely to be waiting for."""

    rank: int
    activity: str
    silent_seconds: float
    # The rank's whole process has stood still for this long. It is 0 for a process that runs.
    frozen_seconds: float
    # The rank has begun this many collectives. One that waits in a collective is one ahead of the rank it waits for.
    collectives: int

    @property
    def innocence(self) -> tuple[float, int, float]:
        """A sort key for stragglers. The rank with the lowest is the likeliest cause of a hang."""
        return -self.frozen_seconds, self.collectives, -self.silent_seconds

    def accusation(self, timeout: int) -> str:
        """Returns the status message that names this rank as the cause of a hang."""
        advice = (
            "Its process is frozen."
            if self.frozen_seconds
            else "Its stack is in its worker's log. If the work is merely slow, raise failurePolicy.hangTimeoutSeconds."
        )
        return f"Rank {self.rank} made no progress for {timeout} s while {self.activity}. {advice}"


class Outcome(Document):
    """How an attempt ended on one node."""

    kind: Literal["Invalid", "Waiting", "Failed", "PeerLost", "Stopped", "Succeeded"]
    reason: str = Field("", pattern="^[A-Za-z]{0,64}$")
    message: str = ""
    straggler: Straggler | None = None


class Resumption(Document):
    """The step that an attempt resumed from, and how far the run had come before."""

    step: int
    # This is the last step that the run folder records as finished. Steps after `step` have to be done again.
    reached_step: int
    kept_seconds: float
    time: float


class Notice(Document):
    """A warning for the job's events."""

    reason: str = Field(pattern="^[A-Za-z]{1,64}$")
    message: str = Field(max_length=MAX_MESSAGE_LENGTH)


class RunReport(Document):
    """What a node's ranks know of the run. It starts empty with each attempt, and most of it is rank 0's alone."""

    stage: Literal["Loading", "Training", "Exporting"] = "Loading"
    run_id: str | None = None
    strategy: str | None = None
    device: str | None = None
    # The model's weights take about this much of the node's disk. Only the download before the first attempt says so.
    download_mebibytes: int | None = None
    # This is true while `auto` has leaner memory settings left.
    can_step_down: bool = False
    data: DataCounts | None = None
    resumption: Resumption | None = None
    progress: Progress | None = None
    kept_seconds: float | None = None
    # This is the sum of the tokens of all finished steps, including those of earlier attempts.
    tokens: int | None = None
    step_ended_at: float | None = None
    checkpoint: SavedCheckpoint | None = None
    output: Output | None = None
    evaluation: Evaluated | None = None
    warning: str | None = None
    notices: list[Notice] = Field([], max_length=MAX_NOTICES)
    # This says what a rank is waiting for, such as storage, while it keeps its training state in memory.
    waiting: Outcome | None = None
    # This is true once the attempt has begun to run episodes, which may take long before its first step ends.
    runs_episodes: bool | None = None
    # With grpo.agent.external, the leader offers episodes on this port of its loopback interface.
    episode_port: int | None = Field(None, le=65535)


# These fields of a RunReport change with every step, so a change in them does not end a long poll.
PROGRESS_FIELDS = frozenset({"progress", "kept_seconds", "tokens", "step_ended_at"})


class Report(Document):
    """A node agent's state, which its status server answers with at /status."""

    version: int = PROTOCOL_VERSION
    # The revision rises with each change other than progress. `/status?after=N&wait=S` answers once it differs from N.
    revision: int = 0
    # A node is prepared once the model's files are on it, or fetching them has been given up.
    prepared: bool = False
    # The node agent already listens on this port for the next attempt's rendezvous.
    rendezvous_port: int = Field(0, le=65535)
    # In a rollout pod, the sampler answers on this port once the pod is prepared.
    sampler_port: int | None = Field(None, le=65535)
    terminating: bool = False
    attempt: int = 0
    # The outcome is absent while the attempt's ranks run.
    outcome: Outcome | None = None
    run: RunReport = RunReport()

    @model_validator(mode="after")
    def _is_fit_for_a_status(self) -> Self:
        """Refuses values that a job's status could not hold. A pod runs its owner's image, which may send anything."""
        _check_bounds(self.model_dump(exclude_none=True))
        return self


def _check_bounds(fields: dict[str, Any]) -> None:
    for name, value in fields.items():
        if isinstance(value, dict):
            _check_bounds(value)
        elif isinstance(value, str) and len(value) > _LONGEST_TEXT:
            raise ValueError(f"{name} is too long")
        elif isinstance(value, int) and not 0 <= value <= _LARGEST_COUNT:
            raise ValueError(f"{name} is out of range")
