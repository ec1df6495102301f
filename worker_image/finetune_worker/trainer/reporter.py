"""Tells the node agent what belongs in the job's status and events."""

import logging
from collections.abc import Callable

from finetune_api.messages import MAX_MESSAGE_LENGTH, MAX_NOTICES, Notice
from finetune_api.status import SavedCheckpoint
from finetune_worker.run.result import Result
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

# One more notice points to the other warnings about the data, which leaves one for each of the three trackers.
_DATA_NOTICES = MAX_NOTICES - 4


class Reporter:
    def __init__(self, announce: Callable[..., None]) -> None:
        """`announce` sets the fields of the node's RunReport that its keyword arguments name."""
        self.announce = announce
        self._notices: list[Notice] = []

    def warn(self, reason: str, message: str) -> None:
        """Adds a notice, which the operator turns into a warning event."""
        if len(self._notices) < MAX_NOTICES:
            self._notices.append(Notice(reason=reason, message=message[:MAX_MESSAGE_LENGTH]))
            self.announce(notices=list(self._notices))

    def log_and_warn(self, reason: str, message: str) -> None:
        log.warning("%s", message)
        self.warn(reason, message)

    def warn_of_data(self, warnings: list[str]) -> None:
        for warning in warnings[:_DATA_NOTICES]:
            self.warn("DataWarning", warning)
        if more := warnings[_DATA_NOTICES:]:
            self.warn("DataWarning", f"The leader's log has {len(more)} more. `finetune check` shows them too.")

    def announce_result(self, result: Result, store: Store) -> None:
        self.announce(
            run_id=result.run_id,
            strategy=result.strategy,
            device=result.device,
            data=result.data,
            progress=result.progress,
            tokens=result.tokens,
            evaluation=result.evaluation,
            checkpoint=SavedCheckpoint(step=result.progress.step, uri=store.uri(result.checkpoint)),
            output=result.output(store),
        )
