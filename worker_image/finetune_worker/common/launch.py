"""What a node agent and its ranks tell each other. The node agent imports this, so it stays free of torch."""

import logging
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune_api.messages import Assignment, RolloutServer
from finetune_api.spec import Spec
from finetune_api.terminal import printable

# On this signal the ranks save the last step together, and stop.
DRAIN = signal.SIGTERM
# On this signal the process group is broken, so a rank saves what it can alone, and stops.
ABORT = signal.SIGUSR1
# On this signal the ranks save the step under way, and go on. A rank that is not yet training ignores it by default.
SAVE = signal.SIGURG
SHOW_STACK = signal.SIGUSR2
LIVENESS_PING_SECONDS = 0.25


@dataclass(frozen=True)
class NodeConfig:
    """The folders of the node that the ranks run on, and whether it shares its host."""

    # This folder holds the run folders.
    storage: Path
    # Relative paths in the spec start from this folder, or from the root of the job's storage if it is None.
    inputs: Path | None
    # This folder holds local copies of a bucket's files.
    cache: Path
    # This is True if all the job's nodes are processes on this machine, which share its cores and GPUs.
    single_host: bool
    # The operator keeps the node's present assignment in this file.
    assignment_file: Path | None = None


@dataclass(frozen=True)
class Launch:
    """Everything that a rank is told when it starts."""

    assignment: Assignment
    spec: Spec
    node_config: NodeConfig
    local_rank: int

    @property
    def rank(self) -> int:
        return self.assignment.node_rank * self.spec.workers.processes + self.local_rank

    @property
    def world_size(self) -> int:
        return self.assignment.nodes * self.spec.workers.processes

    @property
    def ranks_on_host(self) -> int:
        return self.world_size if self.node_config.single_host else self.spec.workers.processes

    def rollout_servers(self) -> list[RolloutServer]:
        """Returns the rollout pods that are ready now. They come and go within an attempt."""
        file = self.node_config.assignment_file
        assignment = Assignment.model_validate_json(file.read_bytes()) if file else self.assignment
        return assignment.rollout_servers or []


@dataclass(frozen=True)
class Heartbeat:
    """Says that the rank has made progress in an activity."""

    activity: str | None


@dataclass(frozen=True)
class LivenessPing:
    """Says that the rank's process is running, whether or not it makes progress."""

    collectives: int


@dataclass(frozen=True)
class ReportUpdate:
    """New values for fields of the node's RunReport."""

    fields: dict[str, Any]


class _PrintableFormatter(logging.Formatter):
    """Spells out the escape codes in file names, rows and exceptions, since `kubectl logs` passes them on."""

    def format(self, record: logging.LogRecord) -> str:
        return printable(super().format(record))


def configure_logging(name: str, level: int) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_PrintableFormatter(f"%(asctime)s {name} %(levelname)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("finetune_worker")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level)
