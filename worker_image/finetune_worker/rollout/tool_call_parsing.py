"""Finds the tool calls in a model's answer, in the forms that chat templates write them."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

# In these forms the name stands before the JSON of the arguments.
_NAME_THEN_ARGUMENTS = re.compile(
    r"(?:to=functions\.(?P<gpt_oss>[\w.-]+)[^{]*?<\|message\|>"
    r"|\[TOOL_CALLS\](?P<mistral>[\w.-]+)(?:\[CALL_ID\]\w+)?\[ARGS\]"
    r"|<function=(?P<llama>[\w.-]+)>"
    r"|\u2581call\u2581begin\uff5c>(?:function<[^>]+>)?(?P<deepseek>[\w.-]+)(?:<[^>]+>|\s*```json))\s*(?=\{)"
)
# In these forms each argument has tags of its own. They are Qwen3-Coder's and GLM's.
_TAGGED_FORMS = (
    (r"<function=([\w.-]+)>(?!\s*\{)(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    (r"<tool_call>([\w.-]+)\s*(<arg_key>.*?|)</tool_call>", r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>"),
)
_OBJECT_START = re.compile(r'\{\s*"')


class ToolCall(NamedTuple):
    name: str
    arguments: Any


def tool_calls_in(text: str) -> list[ToolCall]:
    """`text` has to include its special tokens. A malformed call is left out."""
    return list(_named_first(text)) or list(_tagged(text)) or list(_json_objects(text))


def _named_first(text: str) -> Iterator[ToolCall]:
    for found in _NAME_THEN_ARGUMENTS.finditer(text):
        with suppress(ValueError, RecursionError):
            yield ToolCall(next(filter(None, found.groups())), json.JSONDecoder().raw_decode(text, found.end())[0])


def _tagged(text: str) -> Iterator[ToolCall]:
    for call, argument in _TAGGED_FORMS:
        for name, body in re.findall(call, text, re.DOTALL):
            yield ToolCall(name, {key: _parsed(value) for key, value in re.findall(argument, body, re.DOTALL)})


def _json_objects(text: str) -> Iterator[ToolCall]:
    """Hermes, Qwen, Llama 3 and the earlier Mistrals write one object with the name and the arguments."""
    position = 0
    while found := _OBJECT_START.search(text, position):
        try:
            value, position = json.JSONDecoder().raw_decode(text, found.start())
        except (ValueError, RecursionError):
            position = found.end()
            continue
        function = value["function"] if isinstance(value.get("function"), dict) else value
        name, keys = function.get("name") or function.get("tool_name"), function.keys() & {"arguments", "parameters"}
        if isinstance(name, str) and keys:
            arguments = function[min(keys)]
            yield ToolCall(name, _parsed(arguments) if isinstance(arguments, str) else arguments)


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    return text
