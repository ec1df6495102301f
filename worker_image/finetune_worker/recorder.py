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
from finetune_worker.run_folder.metrics import Metrics, StepRecord
from finetune_worker.run_folder.opening import OpenRun
from finetune_worker.run_folder.store import Store

# Apart from the other logs, since `finetune run` shows progress in its own way.
progress_log = logging.getLogger("finetune_worker.progress")

_SPEED_WINDOW_STEPS = 20
_LOG_INTERVAL_SECONDS = 10


class Recorder:
    """Records nothing: that is rank 0's job."""

    def finished(
        self, step: int, rows: Sequence[Row], loss: float, norm: float | None, learning_rate: float, seconds: float
    ) -> None:
        pass

    def history(self) -> bytes:
        return b""


class LeadRecorder(Recorder):
    def __init__(
        self, store: Store, run: OpenRun, history: bytes, attempt: int, total_steps: int, announce: Callable[..., None]
    ) -> None:
        self._store, self._run, self._announce = store, run, announce
        self._attempt, self._total_steps = attempt, total_steps
        self._identified = run.is_recorded
        self._recent: deque[StepRecord] = deque(maxlen=_SPEED_WINDOW_STEPS)
        self._logged_at = -math.inf
        run.fence.check()
        self._metrics = metrics = Metrics(store, history)
        resumption = Resumption(
            step=self.progress.step,
            reached_step=metrics.reached_step,
            kept_seconds=metrics.kept_seconds,
            time=time.time(),
        )
        announce(
            resumption=resumption, progress=self.progress, run_id=run.identity.run_id if self._identified else None
        )

    @property
    def progress(self) -> Progress:
        last = self._metrics.last
        progress = Progress(step=last.step if last else 0, total_steps=self._total_steps, loss=last and last.loss)
        if seconds := sum(record.seconds for record in self._recent):
            progress.tokens_per_second = round(sum(record.tokens for record in self._recent) / seconds)
            progress.eta_seconds = round((self._total_steps - progress.step) * seconds / len(self._recent))
        return progress

    def finished(
        self, step: int, rows: Sequence[Row], loss: float, norm: float | None, learning_rate: float, seconds: float
    ) -> None:
        self._run.fence.check()
        if not self._identified:
            self._store.create(identity.FILE, self._run.identity.model_dump_json(indent=2, exclude_none=True).encode())
            self._identified = True
        record = StepRecord(
            step=step,
            loss=loss,
            grad_norm=norm,
            learning_rate=learning_rate,
            tokens=sum(map(count_tokens, rows)),
            supervised_tokens=sum(map(count_supervised, rows)),
            attempt=self._attempt,
            writer=self._run.fence.writer,
            time=time.time(),
            seconds=seconds,
        )
        self._metrics.add(record)
        self._recent.append(record)
        progress = self.progress
        self._announce(
            stage="Training",
            run_id=self._run.identity.run_id,
            progress=progress,
            kept_seconds=self._metrics.kept_seconds,
            step_ended_at=record.time,
        )
        if time.monotonic() - self._logged_at >= _LOG_INTERVAL_SECONDS or step == self._total_steps:
            self._logged_at = time.monotonic()
            speed = progress.tokens_per_second
            progress_log.info("Step %d of %d: loss %.4f, %s tokens/s.", step, self._total_steps, loss, speed)

    def history(self) -> bytes:
        return self._metrics.snapshot()
