"""What a rank tells a tracker's helper, and what a tracker has to do."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from finetune_api.spec import Spec


@dataclass(frozen=True)
class Run:
    spec: Spec
    job_name: str
    run_id: str
    # The run folder's path or URI.
    folder: str
    writer: int
    # The checkpoint's last step. A tracker may hold later ones, from an attempt that did not save them.
    resumed_step: int


class Point(NamedTuple):
    step: int
    time: float
    # Named as in metrics.jsonl.
    metrics: dict[str, float]


@dataclass(frozen=True)
class Trouble:
    # None if a later attempt has the run, which is nothing to warn of.
    cause: str | None
    # Trying again is of no use.
    lasting: bool = False


class Misconfigured(Exception):
    pass


class Tracker(Protocol):
    """Each tracker's module has `connect(run, store)`, which finds or makes the run there and gives one of these."""

    # Where to go on from. It is sent every step from this one.
    first_step: int

    def send(self, points: list[Point]) -> None:
        """In the order of their steps. No metric comes twice for a step."""

    def end(self, finished: bool) -> None: ...
