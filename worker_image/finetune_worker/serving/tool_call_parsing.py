"""Finds the tool calls in a model's answer, which has to include its special tokens."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from finetune_worker.data.embedded import require_shallow
from finetune_worker.data.rows import BadRow
from finetune_worker.serving.call_styles import STYLES, Reader, Style, ToolCall, call_in, json_calls

# Where a call is a message of its own, the message's header belongs to it.
_HEADER = r"(?:<\|eom\|>)?(?:<\|start\|>assistant)?(?:<\|channel\|>\w{1,20})? ?(?:to=[\w.-]{1,200}<\|message\|>)?"
_OPENER = re.compile("|".join(map(re.escape, STYLES)))
_HEADER_AT_END = re.compile(rf"{_HEADER}\Z")
_LONGEST_HEADER = 300
_OBJECT_START = re.compile(r'\{\s*"')


class Malformed(NamedTuple):
    """What starts as a call and cannot be read as one."""

    text: str


def split_calls(text: str, schemas: Mapping[str, Any]) -> Iterator[str | ToolCall | Malformed]:
    """Yields the calls and the text around them, in order. `schemas` has the tools' parameters by their names."""
    reader, position = Reader(text, 0, schemas), 0
    # Llama 3 does not mark a call, so only its place and a tool's name tell it from other JSON.
    unmarked = _read(Style(json_calls), reader) if text.lstrip().startswith("{") else []
    if unmarked and all(call.name in schemas for call in unmarked):
        yield from unmarked
        position = reader.position
    while opener := _OPENER.search(text, position):
        header = _HEADER_AT_END.search(text, max(position, opener.start() - _LONGEST_HEADER), opener.start())
        start = header.start() if header and header[0].strip() else opener.start()
        yield text[position:start]
        style, reader.position = STYLES[opener[0]], opener.end()
        if calls := _read(style, reader):
            yield from calls
            position = reader.position
        else:
            # What looks like a call inside a malformed one may be part of an argument.
            end = text.find(style.closer, opener.end()) if style.closer else -1
            position = end + len(style.closer) if end >= 0 else len(text)
            yield Malformed(text[start:position])
    yield text[position:]


def tool_calls_in(text: str) -> list[ToolCall]:
    """Lists the calls of an answer whose tools are not known, so an object of the right shape counts anywhere."""
    calls: list[ToolCall] = []
    for part in split_calls(text, {}):
        calls += [part] if isinstance(part, ToolCall) else _json_objects(part if isinstance(part, str) else part.text)
    return calls


def is_valid(call: ToolCall) -> bool:
    """Tells whether a call can be sent to a client as JSON, and be read when it comes back."""
    with suppress(BadRow, ValueError, TypeError, RecursionError):
        require_shallow([{"function": {"arguments": call.arguments}}], "the calls")
        json.dumps(call.arguments, allow_nan=False)
        return isinstance(call.name, str) and isinstance(call.arguments, dict)
    return False


def _read(style: Style, reader: Reader) -> list[ToolCall]:
    with suppress(ValueError, RecursionError):
        calls = style.read(reader)
        if style.closer:
            reader.close(style.closer)
        return calls if all(map(is_valid, calls)) else []
    return []


def _json_objects(text: str) -> Iterator[ToolCall]:
    position = 0
    while found := _OBJECT_START.search(text, position):
        position = found.end()
        with suppress(ValueError, RecursionError):
            value, position = json.JSONDecoder().raw_decode(text, found.start())
            yield call_in(value)
