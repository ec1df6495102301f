"""Shows the answers of `finetune chat` as they come: one as running text, and several side by side."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

import typer
from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text

from finetune_api.terminal import printable
from finetune_client.cli.conversation_text import Message, one_line, parts_of, show_labelled


@dataclass
class Reply:
    """One model's answer, put together from the chunks of its stream."""

    model: str
    content: str = ""
    reasoning: str = ""
    calls: dict[int, Message] = field(default_factory=dict)
    tokens: int = 0
    is_cut_off: bool = False

    @property
    def message(self) -> Message:
        parts = {"reasoning_content": self.reasoning, "tool_calls": list(self.calls.values())}
        return {"role": "assistant", "content": self.content} | {name: part for name, part in parts.items() if part}

    def add(self, chunk: dict[str, Any]) -> None:
        self.tokens = (chunk.get("usage") or {}).get("completion_tokens", self.tokens)
        for choice in chunk["choices"]:
            delta = choice["delta"]
            self.content += delta.get("content") or ""
            self.reasoning += delta.get("reasoning_content") or ""
            self.is_cut_off |= choice.get("finish_reason") == "length"
            for piece in delta.get("tool_calls") or ():
                empty = {"id": piece.get("id"), "type": "function", "function": {"name": "", "arguments": ""}}
                function = self.calls.setdefault(piece["index"], empty)["function"]
                for name in function:
                    function[name] += piece.get("function", {}).get(name) or ""


class View(Protocol):
    def update(self) -> None: ...

    def close(self) -> None: ...


@contextmanager
def viewing(replies: list[Reply]) -> Iterator[View]:
    console = Console(markup=False, highlight=False, emoji=False)
    view: View
    if len(replies) == 1:
        view = _RunningText(replies[0])
    else:
        view = _Columns(replies, console) if console.is_terminal else _Labelled(replies)
    try:
        yield view
    finally:
        view.close()


class _RunningText:
    """The reasoning goes to stderr, so that a pipe gets only the answer."""

    def __init__(self, reply: Reply) -> None:
        self._reply, self._reasoned, self._answered = reply, 0, 0
        self._is_reasoning = False

    def update(self) -> None:
        if new := self._reply.reasoning[self._reasoned :]:
            typer.secho(printable(new if self._is_reasoning else f"reasoning: {new}"), nl=False, err=True, dim=True)
            self._reasoned, self._is_reasoning = len(self._reply.reasoning), True
        if new := self._reply.content[self._answered :]:
            self._end_reasoning()
            typer.echo(printable(new), nl=False)
            self._answered = len(self._reply.content)

    def close(self) -> None:
        self._end_reasoning()
        if self._answered or not self._reply.calls:
            typer.echo()
        for label, text in parts_of(self._reply.message):
            if label == "tool call":
                typer.secho(f"{label}: {one_line(text)}", fg="cyan")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            typer.echo(err=True)
        self._is_reasoning = False


class _Labelled:
    """A pipe has no width to share, so each answer is printed whole, under its model's name."""

    def __init__(self, replies: list[Reply]) -> None:
        self._replies = replies

    def update(self) -> None:
        pass

    def close(self) -> None:
        for reply in self._replies:
            typer.echo(f"{one_line(reply.model)}:")
            for label, text in parts_of(reply.message):
                show_labelled(label, text)
        typer.echo()


class _Columns:
    def __init__(self, replies: list[Reply], console: Console) -> None:
        self._replies, self._console = replies, console
        self._live = Live(console=console, get_renderable=self._table, refresh_per_second=8)
        self._live.start()

    def update(self) -> None:
        pass

    def close(self) -> None:
        self._live.stop()

    def _table(self) -> Table:
        table = Table(box=None, expand=True, pad_edge=False, padding=(0, 2))
        for reply in self._replies:
            table.add_column(Text(one_line(reply.model)), ratio=1, overflow="fold")
        table.add_row(*map(_cell, self._replies))
        return table


def _cell(reply: Reply) -> Text:
    styles = {"reasoning": "dim", "tool call": "cyan"}
    return Text("\n").join(
        Text(printable(f"{label}: {text}" if label in styles else text), styles.get(label, ""))
        for label, text in parts_of(reply.message)
    )
