"""What a backend observes, in terms that fit both pods and local processes."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from finetune_api.messages import Report
from finetune_api.status import Cause


@dataclass(frozen=True)
class Worker:
    name: str
    state: Literal["pending", "running", "exited"]
    address: str | None = None
    # The order and the attempt of its present assignment.
    told: tuple[str, int] = ("wait", 0)
    # Set once it is being deleted: the end of its grace period.
    gone_at: datetime | None = None
    # How the cluster took it away, if it did.
    disruption: Cause | None = None
    # What keeps it from running or from being reached.
    obstacle: Cause | None = None
    # As a shell reports it.
    exit_code: int | None = None
    # Completes "Worker NAME …".
    exit_description: str = "exited"


@dataclass(frozen=True)
class Seen:
    # A worker that is not here is known not to exist.
    workers: Mapping[str, Worker]
    # The last that was heard from each agent, which may since have gone.
    reports: Mapping[str, Report] = field(default_factory=dict)
    # Why the last try at creating a worker failed.
    obstacle: Cause | None = None
    default_image: str | None = None
