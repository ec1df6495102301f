"""What a pass decides."""

from dataclasses import dataclass
from datetime import datetime

from finetune_api.messages import Assignment
from finetune_api.status import Status


@dataclass(frozen=True)
class Create:
    name: str
    assignment: Assignment
    # Nodes to keep off.
    avoid: tuple[str, ...] = ()


@dataclass(frozen=True)
class Assign:
    name: str
    assignment: Assignment


@dataclass(frozen=True)
class Delete:
    name: str


@dataclass(frozen=True)
class Dequeue:
    """Gives a Kueue pod group's quota back."""

    pod_group: str


@dataclass(frozen=True)
class Expire:
    """Deletes the job itself."""


Action = Create | Assign | Delete | Dequeue | Expire


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


@dataclass(frozen=True)
class Decision:
    status: Status
    # They follow from the status, so a pass that dies half way is simply made again.
    actions: list[Action]
    events: list[Event]
    # When to look again even if nothing happens.
    wake_at: datetime | None
