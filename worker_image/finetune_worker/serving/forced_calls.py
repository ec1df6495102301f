"""tool_choice: makes a model call a tool, by ending the prompt with the start of the call."""

from dataclasses import replace
from itertools import takewhile
from typing import Any

from finetune_worker.data.chat_template import PROBE_CALL
from finetune_worker.data.rows import Chat
from finetune_worker.serving.chat_format import ChatFormat
from finetune_worker.serving.errors import ApiError


def start_of_call(chat_format: ChatFormat, chat: Chat, tool_choice: str | dict[str, Any]) -> list[int]:
    """Returns the tokens that all the calls which satisfy `tool_choice` start with. Mostly there are none."""
    if tool_choice in ("auto", "none"):
        return []
    names = _allowed_names(chat, tool_choice)
    # The calls differ in all that the model is free to choose.
    variants: list[tuple[str, dict[str, Any]]] = [("call00001", {"a": "b"}), ("Z00000002", {"Z": 1}), ("000000003", {})]
    turns = [_turn(chat_format, chat, name, call_id, arguments) for name in names for call_id, arguments in variants]
    start = [tokens[0] for tokens in takewhile(lambda tokens: len(set(tokens)) == 1, zip(*turns, strict=False))]
    if not start:
        raise ApiError(
            "tool_choice can only be auto or none, because the server cannot start a call in this model's format.",
            "tool_choice",
            "unsupported_value",
        )
    return start


def _allowed_names(chat: Chat, tool_choice: str | dict[str, Any]) -> list[str]:
    offered = [tool["function"]["name"] for tool in chat.tools or ()]
    if not offered:
        raise ApiError("tool_choice asks for a call, but the request has no tools.", "tool_choice")
    if isinstance(tool_choice, str):
        # What the first and the last name in the alphabet have in common, all have.
        return list({min(offered), max(offered)})
    function = tool_choice.get("function")
    if tool_choice.get("type", "function") != "function" or not isinstance(function, dict):
        raise ApiError("tool_choice should be none, auto, required, or name a function.", "tool_choice")
    if (name := function.get("name")) not in offered:
        raise ApiError(f"tool_choice names {name!r}, which is not among the tools.", "tool_choice")
    return [str(name)]


def _turn(chat_format: ChatFormat, chat: Chat, name: str, call_id: str, arguments: dict[str, Any]) -> list[int]:
    """Returns the tokens of a turn with this call, or none if the server would not read them as a call."""
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    probe = replace(chat, messages=[PROBE_CALL[0], PROBE_CALL[1] | {"tool_calls": [call]}], tools=None)
    context, target = chat_format.last_turn(probe)
    prompt = chat_format.encode(context)
    whole = chat_format.encode(context + target)
    ids = whole[len(prompt) :] if whole[: len(prompt)] == prompt else chat_format.encode(target)
    return ids if "tool_calls" in chat_format.answer(ids, prompt, chat.tools) else []
