"""Records finished steps: in the run folder, in the log, and for the job's status."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Sequence

from finetune_api.messages import Resumption
from finetune_api.status import Progress
from finetune_worker.data.rows import Row, count_supervised, count_tokens
from finetune_worker.run_folder import identity
from finetune_worker.run_folder.fence import Fence
from finetune_worker.run_folder.metrics import MetricsFile, StepRecord
from finetune_worker.run_folder.opening import OpenRun
from finetune_worker.run_folder.store import Store

# Apart from the other logs, since `finetune run` shows progress in its own way.
progress_log = logging.getLogger("finetune_worker.progress")

_SPEED_WINDOW_STEPS = 20
_LOG_INTERVAL_SECONDS = 10


class Recorder:
    """Keeps the run's metrics in memory. Every rank does, since any may be the survivor that saves them."""

    def __init__(self, history: bytes, attempt: int, writer: int) -> None:
        self._lines, self._attempt, self._writer = bytearray(history), attempt, writer

    def finished(
        self, step: int, rows: Sequence[Row], loss: float, norm: float | None, learning_rate: float, seconds: float
    ) -> None:
        record = StepRecord(
            step=step,
            loss=loss,
            grad_norm=norm,
            learning_rate=learning_rate,
            tokens=sum(map(count_tokens, rows)),
            supervised_tokens=sum(map(count_supervised, rows)),
            attempt=self._attempt,
            writer=self._writer,
            time=time.time(),
            seconds=seconds,
        )
        self._lines += f"{record.to_json()}\n".encode()
        self._publish(record)

    def history(self) -> bytes:
        return bytes(self._lines)

    def close(self) -> None:
        pass

    def _publish(self, record: StepRecord) -> None:
        pass


class LeadRecorder(Recorder):
    def __init__(
        self,
        store: Store,
        fence: Fence,
        run: OpenRun,
        history: bytes,
        attempt: int,
        total_steps: int,
        announce: Callable[..., None],
    ) -> None:
        super().__init__(history, attempt, run.writer)
        self._store, self._fence, self._identity = store, fence, run.identity
        self._total_steps, self._announce = total_steps, announce
        self._identified = run.is_recorded
        self._recent: deque[StepRecord] = deque(maxlen=_SPEED_WINDOW_STEPS)
        self._logged_at = -math.inf
        records = [StepRecord.model_validate_json(line) for line in history.splitlines()]
        self._last = records[-1] if records else None
        self._kept_seconds = sum(record.seconds for record in records)
        fence.check()
        self._file = MetricsFile(store, history)
        resumption = Resumption(
            step=self.progress.step,
            reached_step=self._file.reached_step,
            kept_seconds=self._kept_seconds,
            time=time.time(),
        )
        announce(
            resumption=resumption, progress=self.progress, run_id=run.identity.run_id if self._identified else None
        )

    @property
    def progress(self) -> Progress:
        last = self._last
        progress = Progress(step=last.step if last else 0, total_steps=self._total_steps, loss=last and last.loss)
        if seconds := sum(record.seconds for record in self._recent):
            progress.tokens_per_second = round(sum(record.tokens for record in self._recent) / seconds)
            progress.eta_seconds = round((self._total_steps - progress.step) * seconds / len(self._recent))
        return progress

    def close(self) -> None:
        """Writes the whole file, which also drops a line from a stale writer that froze just after the fence."""
        if self._recent:
            self._fence.check()
            self._file.rewrite(self.history())

    def _publish(self, record: StepRecord) -> None:
        if self._file.is_due:
            self._fence.check()
            if not self._identified:
                identity.record(self._store, self._identity)
                self._identified = True
            self._file.catch_up(self._lines)
        self._last = record
        self._kept_seconds += record.seconds
        self._recent.append(record)
        progress = self.progress
        self._announce(
            stage="Training",
            run_id=self._identity.run_id,
            progress=progress,
            kept_seconds=self._kept_seconds,
            step_ended_at=record.time,
        )
        if time.monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS or record.step == self._total_steps:
            self._logged_at = time.monotonic()
            figures = record.step, self._total_steps, record.loss, progress.tokens_per_second
            progress_log.info("Step %d of %d: loss %.4f, %s tokens/s.", *figures)
