"""Shows what the client and its jobs are doing: on stderr, or in a notebook's cell."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from rich.console import Console
from rich.filesize import decimal

from finetune_api.status import Status
from finetune_api.terminal import printable
from finetune_client import figures
from finetune_client.progress_bars import Bar, LineBar, NotebookBar, TerminalBar
from finetune_operator.lifecycle.decision import Event

# Where the workers' logs are shown, they already report what events with these reasons do.
_LOGGED_BY_WORKERS = ("CheckpointDamaged", "Resumed", "TrackerFailed")
# These reasons have no event, and a job may spend minutes in each.
_STAGES = ("WaitingForWorkers", "Preparing", "Loading", "Exporting")


class Display:
    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._in_notebook = Console().is_jupyter
        # A notebook paints stderr red.
        self._console = Console(
            stderr=not self._in_notebook,
            force_jupyter=False,
            quiet=quiet,
            markup=False,
            highlight=False,
            emoji=False,
            soft_wrap=True,
        )

    def line(self, text: str, style: str | None = None) -> None:
        self._console.print(printable(text), style=style)

    def lines(self, lines: list[str]) -> None:
        for line in lines:
            self.line(line)

    def output(self, text: str) -> None:
        self.line(text, "dim")

    def event(self, event: Event) -> None:
        self.line(f"{event.reason}: {event.message}", "yellow" if event.warning else None)

    @contextmanager
    def transfer(self, label: str, total: int) -> Iterator[Callable[[int], None]]:
        """Yields a function that takes the number of bytes that have just been moved."""
        done = 0

        def advance(count: int) -> None:
            nonlocal done
            done += count
            bar.update(label, min(done, total), total, f"{decimal(min(done, total))} of {decimal(total)}")

        with closing(bar := self.bar(lambda text: self.line(f"{label}: {text}"), at_once=False)):
            yield advance

    def bar(self, print_line: Callable[[str], None], at_once: bool) -> Bar:
        if self._in_notebook and not self._quiet:
            return NotebookBar()
        if self._console.is_interactive and not self._quiet:
            return TerminalBar(self._console)
        return LineBar(print_line, at_once)


class JobView:
    """Shows one job's progress, events and evaluations as they come."""

    def __init__(self, display: Display, method: str, with_logs: bool = False) -> None:
        self._display, self._method, self._with_logs = display, method, with_logs
        self._bar = display.bar(lambda text: display.line(f"step {text}"), at_once=True)
        self._shown: set[object] = set()

    def close(self) -> None:
        self._bar.close()

    def output(self, text: str) -> None:
        self._display.output(text)

    def event(self, event: Event) -> None:
        if not (self._with_logs and event.reason in _LOGGED_BY_WORKERS):
            self._display.event(event)

    def status(self, status: Status) -> None:
        if status.reason in _STAGES and status.message:
            self._once(status.reason, status.message)
        latest = None if self._with_logs else status.evaluation
        if latest and latest.baseline:
            self._once("baseline", figures.baseline_line(latest.baseline, self._method))
        if progress := status.progress:
            text = f"{progress.step}/{progress.total_steps}  {figures.progress_text(progress)}"
            self._bar.update(status.phase, progress.step, progress.total_steps, text)
        else:
            self._bar.update(status.phase, 0, None, "")
        if latest and not figures.is_only_baseline(status):
            self._once(latest.step, figures.evaluation_line(latest, self._method))

    def _once(self, key: object, text: str) -> None:
        if key not in self._shown:
            self._shown.add(key)
            self._display.line(text)
