"""A rank's link to the attempt that it is part of."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from finetune_api.messages import Outcome
from finetune_worker.common.launch import Launch
from finetune_worker.run.identity import Identity


@dataclass(frozen=True)
class Attempt:
    launch: Launch
    identity: Identity
    # Sets the fields of the node's report that its keyword arguments name.
    announce: Callable[..., None]
    # Takes a reason and a message, which go to the log and the job's events. It is for rank 0.
    warn: Callable[[str, str], None]
    # This is set once the rank has been asked to save and stop.
    stop_requested: threading.Event = field(default_factory=threading.Event)

    def report_waiting(self, cause: Outcome | None) -> None:
        self.announce(waiting=cause)
