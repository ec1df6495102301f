"""Prints messages in OpenAI's form. Their text is indented and escaped, so none of it can pass for a heading."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import typer

from finetune_api.terminal import printable

Message = dict[str, Any]

_LABEL_WIDTH = 13
_COLOURS = {"assistant": "green", "reasoning": "magenta", "tool call": "cyan", "tool result": "cyan"}


def heading(text: str) -> None:
    typer.secho(one_line(text), bold=True)


def one_line(text: str) -> str:
    return printable(text).replace("\n", r"\n")


def show_messages(messages: Iterable[Message]) -> None:
    for message in messages:
        for label, text in parts_of(message):
            show_labelled(label, text)


def show_labelled(label: str, text: str) -> None:
    shown = typer.style(f"{one_line(label)}:".ljust(_LABEL_WIDTH - 1), fg=_COLOURS.get(label, "blue"))
    typer.echo(f"  {shown} " + printable(text).replace("\n", "\n" + " " * (2 + _LABEL_WIDTH)))


def parts_of(message: Message) -> Iterator[tuple[str, str]]:
    """Yields a label and a text for each of a message's reasoning, content and tool calls."""
    role, calls = str(message.get("role")), message.get("tool_calls") or []
    if reasoning := message.get("reasoning_content") or message.get("reasoning"):
        yield "reasoning", _as_text(reasoning).strip("\n")
    if (content := _as_text(message.get("content"))) or not (calls or reasoning):
        yield "tool result" if role == "tool" else role, content
    for call in calls if isinstance(calls, list) else [calls]:
        function = call.get("function", call) if isinstance(call, dict) else None
        is_call = isinstance(function, dict) and "name" in function
        yield "tool call", _call_text(function) if function and is_call else _as_text(call)


def _call_text(function: Message) -> str:
    return f"{function['name']}({_as_text(function.get('arguments'))})"


def _as_text(value: Any) -> str:
    if value is None or isinstance(value, str):
        return value or ""
    if isinstance(value, list) and value and all(isinstance(part, dict) and "type" in part for part in value):
        return "".join(str(part.get("text", f"[{part['type']}]")) for part in value)
    return json.dumps(value, ensure_ascii=False)
