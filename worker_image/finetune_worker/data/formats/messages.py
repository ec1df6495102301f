"""`messages`: a conversation as a list of {role, content}."""

import json
from typing import Any

from finetune_worker.data.cells import Cells, as_text
from finetune_worker.data.rows import BadRow, Chat, Message

COLUMNS = ("messages",)
ROLES = ("system", "developer", "user", "assistant", "tool")


def read(cells: Cells) -> Chat:
    tools = _parsed(cells.get("tools"), "the tools") or None
    if tools and not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise BadRow("the tools should be a list of JSON schemas")
    return Chat(read_messages(cells.get("messages")), tools)


def read_messages(value: object) -> list[Message]:
    if not isinstance(value, list):
        raise BadRow("the messages should be a list of {role, content} objects")
    return [_message(item, f"message {number}") for number, item in enumerate(value, start=1)]


def _message(item: object, where: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"{where} should be an object with role and content")
    message = {key.strip().lower(): value for key, value in item.items() if value is not None}
    role = str(message.get("role", "")).strip().lower()
    if role not in ROLES:
        found, private = ("an unknown", f"{message['role']!r:.40}") if "role" in message else ("no", "")
        raise BadRow(f"{where} has {found} role; the roles are {', '.join(ROLES)}", private)
    if message.get("weight", 1) not in (0, 1):
        raise BadRow(f"{where} has a weight other than 0 or 1")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _tool_calls(calls, where)
    elif "content" not in message:
        raise BadRow(f"{where} has no content")
    return {**message, "role": role, "content": _content(message.get("content", ""), where)}


def _content(value: object, where: str) -> str:
    if not isinstance(value, list):
        return as_text(value, f"the content of {where}")
    if not all(isinstance(part, dict) and part.get("type") == "text" for part in value):
        raise BadRow(f"the content of {where} has a part that is not text")
    return "".join(as_text(part.get("text"), f"a part of {where}") for part in value)


def _tool_calls(calls: Any, where: str) -> list[dict[str, Any]]:
    calls = _parsed(calls, f"the tool calls in {where}")
    calls = calls if isinstance(calls, list) else [calls]
    functions = [call.get("function", call) if isinstance(call, dict) else None for call in calls]
    for function in functions:
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"{where} has a tool call without a function's name")
        function["arguments"] = _parsed(function.get("arguments") or {}, f"the tool arguments in {where}")
    return calls


def _parsed(value: Any, what: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} are not valid JSON ({error.msg})") from None
