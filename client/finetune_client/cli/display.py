"""Shows a job's progress on stderr: as a bar on a terminal, and as plain lines elsewhere."""

import math
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn

from finetune_api.status import Progress as JobProgress
from finetune_api.status import Status
from finetune_api.terminal import printable
from finetune_operator.lifecycle.decision import Event

_LINE_INTERVAL_SECONDS = 5
# Events with these reasons are not shown, because the workers' own logs already report them.
_LOGGED_BY_WORKERS = ("CheckpointDamaged", "Resumed", "TrackerFailed")


def _format_metrics(progress: JobProgress) -> str:
    parts = [] if progress.loss is None else [f"loss {progress.loss:.4f}"]
    parts += [] if progress.reward is None else [f"reward {progress.reward:.4f}"]
    if progress.tokens_per_second is not None and progress.eta_seconds is not None:
        parts += [f"{progress.tokens_per_second:,} tokens/s", f"{timedelta(seconds=progress.eta_seconds)} left"]
    return "  ".join(parts)


class Display:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}"),
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.fields[figures]}"),
            console=self._console,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("Starting", total=None, figures="")
        self._shown_step, self._shown_at = 0, -math.inf

    def __enter__(self) -> "Display":
        if self._console.is_interactive:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_interactive:
            self._bar.stop()

    def line(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def output(self, text: str) -> None:
        self.line(text, "dim")

    def event(self, event: Event) -> None:
        if event.reason not in _LOGGED_BY_WORKERS:
            self.line(f"{event.reason}: {event.message}", "yellow" if event.warning else None)

    def status(self, status: Status) -> None:
        progress = status.progress
        self._bar.update(self._task, description=status.phase)
        if not progress:
            return
        self._bar.update(
            self._task, completed=progress.step, total=progress.total_steps, figures=_format_metrics(progress)
        )
        is_due = time.monotonic() - self._shown_at >= _LINE_INTERVAL_SECONDS or progress.step == progress.total_steps
        if not self._console.is_interactive and is_due and progress.step != self._shown_step:
            self._shown_step, self._shown_at = progress.step, time.monotonic()
            self.line(f"step {progress.step}/{progress.total_steps}  {_format_metrics(progress)}")
