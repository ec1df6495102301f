"""One line of progress, drawn in the way that suits a terminal, a notebook or a log file."""

import html
import math
import time
from collections.abc import Callable
from typing import Any, Protocol

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

_LINE_SECONDS, _NOTEBOOK_SECONDS = 5, 0.2


class Bar(Protocol):
    def update(self, label: str, done: int, total: int | None, text: str) -> None: ...

    def close(self) -> None: ...


class TerminalBar:
    def __init__(self, console: Console) -> None:
        columns = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[text]}", markup=False)
        self._progress = Progress(
            SpinnerColumn(), columns[0], BarColumn(bar_width=20), columns[1], console=console, redirect_stdout=False
        )
        self._task = self._progress.add_task("Starting", total=None, text="")
        self._progress.start()

    def update(self, label: str, done: int, total: int | None, text: str) -> None:
        self._progress.update(self._task, description=label, completed=done, total=total, text=text)

    def close(self) -> None:
        self._progress.stop()


class NotebookBar:
    """Redraws one output of the cell, which needs no widgets."""

    def __init__(self) -> None:
        from IPython.display import display

        self._output: Any = display({"text/plain": "Starting"}, raw=True, display_id=True)
        self._content: dict[str, str] = {}
        self._drawn_at = -math.inf

    def update(self, label: str, done: int, total: int | None, text: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress>' if total else "<progress></progress>"
        self._content = {
            "text/plain": f"{label} {text}",
            "text/html": f"{html.escape(label)} {bar} {html.escape(text)}",
        }
        if time.monotonic() - self._drawn_at >= _NOTEBOOK_SECONDS:
            self.close()

    def close(self) -> None:
        self._drawn_at = time.monotonic()
        if self._content:
            self._output.update(self._content, raw=True)


class LineBar:
    """Prints a line now and then, and one at the end."""

    def __init__(self, print_line: Callable[[str], None], at_once: bool) -> None:
        self._print_line = print_line
        self._shown, self._shown_at = 0, -math.inf if at_once else time.monotonic()

    def update(self, label: str, done: int, total: int | None, text: str) -> None:
        if done != self._shown and (time.monotonic() - self._shown_at >= _LINE_SECONDS or done == total):
            self._shown, self._shown_at = done, time.monotonic()
            self._print_line(text)

    def close(self) -> None:
        pass
