"""Reads structure that was saved as a string: JSON, or what Python prints for lists and dicts, as pandas saves them."""

import ast
import json
import re
from contextlib import suppress
from typing import Any

from finetune_worker.data.rows import BadRow

MAX_DEPTH = 100
# A chat template may indent JSON, which makes a small but deep value large. This bounds the sum of its items' depths.
_MAX_INDENTS = 500_000

_SPEAKERS = frozenset(
    {"system", "developer", "user", "human", "assistant", "model", "gpt", "chatgpt", "tool", "ipython"}
    | {"function", "function_call", "function_response", "observation"}
)
_STARTS_STRUCTURE = re.compile(r"""\s*(\[|\{|"\s*[\[{])""")
_STARTS_OBJECT = re.compile(r"""\s*+"?\[?\s*+"?\{""")
_KEY = r"""["']({})\\*["']\s*:"""
_SPEAKER_KEY = re.compile(_KEY.format("role|from"), re.IGNORECASE)
_SPEECH_KEY = re.compile(_KEY.format("content|value|parts|tool_calls"), re.IGNORECASE)
_TEXT_PART = re.compile(_KEY.format("type") + r"""\s*\\*["'](input_|output_)?text\\*["']""")
# The closing quotes are optional, so that a string that is never closed is scanned only once.
_PYTHON_TOKEN = re.compile(r"""'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|True|False|None""", re.DOTALL)


class TypedNumber(float):
    """A number that remembers how it was written, so that the answer 1.50 is not taught as 1.5."""

    __slots__ = ("text",)
    text: str

    def __new__(cls, text: str) -> "TypedNumber":
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = json.JSONDecoder(parse_float=TypedNumber, strict=False)


def parsed(value: Any, what: str) -> Any:
    """Parses a value that may be given in a string. Any other value is returned as it is."""
    if not (isinstance(value, str) and value):
        return value
    try:
        return _load(value)
    except json.JSONDecodeError as error:
        raise BadRow(f"{what} are not valid JSON ({error.msg})") from None
    except RecursionError:
        raise BadRow(f"{what} are nested more than {MAX_DEPTH} deep") from None
    except ValueError:
        raise BadRow(f"{what} have a number with too many digits") from None


def structure_or_text(value: Any) -> Any:
    """Returns the list or the object that a string holds. Any other value is returned as it is."""
    if isinstance(value, str) and _STARTS_STRUCTURE.match(value):
        with suppress(ValueError, RecursionError):
            return found if isinstance(found := _load(value), list | dict) else value
    return value


def turns_or_text(value: Any) -> Any:
    """Returns the message or the messages that a string holds. Other JSON is a text like any other."""
    if not (isinstance(value, str) and resembles_turns(value)):
        return value
    found = structure_or_text(value)
    if isinstance(found, list):
        found = list(map(structure_or_text, found))
    return found if all(map(is_turn, found if isinstance(found, list) else [found])) else value


def resembles_turns(text: str) -> bool:
    return bool(_STARTS_OBJECT.match(text) and _SPEAKER_KEY.search(text) and _SPEECH_KEY.search(text))


def resembles_structure(text: str) -> bool:
    """Tells whether a text looks like messages, or like the parts of a message's content."""
    return bool(_STARTS_OBJECT.match(text) and (resembles_turns(text) or _TEXT_PART.search(text)))


def require_shallow(value: object, what: str) -> None:
    level, indents = [value], 0
    for depth in range(1, MAX_DEPTH + 2):
        nested = (cell.values() if isinstance(cell, dict) else cell for cell in level if isinstance(cell, dict | list))
        if not (level := [item for items in nested for item in items]):
            return
        if (indents := indents + depth * len(level)) > _MAX_INDENTS:
            raise BadRow(f"{what} have too many nested values to be written out")
    raise BadRow(f"{what} are nested more than {MAX_DEPTH} deep")


def is_turn(item: object) -> bool:
    if not isinstance(item, dict):
        return False
    fields = {key.strip().lower(): value for key, value in item.items()}
    speaker = fields.get("role") or fields.get("from")
    return isinstance(speaker, str) and speaker.strip().lower() in _SPEAKERS


def _token_as_json(token: re.Match[str]) -> str:
    text = token[0]
    is_plain_string = len(text) > 1 and text[0] == text[-1] and "\\" not in text
    return json.dumps(text[1:-1] if is_plain_string else ast.literal_eval(text))


def _load(text: str) -> Any:
    try:
        value = _DECODER.decode(text)
    except json.JSONDecodeError as error:
        if not _STARTS_STRUCTURE.match(text):
            raise
        # `ast.literal_eval` of the whole text would take hundreds of bytes for each character.
        try:
            return _DECODER.decode(_PYTHON_TOKEN.sub(_token_as_json, text))
        except (ValueError, SyntaxError):
            raise error from None
    # JSON that was saved as a string may have been encoded once more on its way.
    return structure_or_text(value)
