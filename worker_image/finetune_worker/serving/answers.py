"""An assistant's answer, or a piece of one, and its shape in OpenAI's API."""

import json
import string
from dataclasses import dataclass, field
from typing import Any, Protocol

from finetune_worker.common import seeds
from finetune_worker.serving.call_styles import ToolCall

# Mistral's templates refuse an id that is not nine letters and digits, and the others take any.
_ID_ALPHABET, _ID_LENGTH = string.ascii_letters + string.digits, 9


@dataclass
class Answer:
    content: str = ""
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def extend(self, piece: "Answer") -> None:
        self.content += piece.content
        self.reasoning += piece.reasoning
        self.calls += piece.calls

    def message(self, seed: int) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": self.content or (None if self.calls else "")}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [_as_openai(call, seeds.derive(seed, n)) for n, call in enumerate(self.calls)]
        return message


class Parser(Protocol):
    def feed(self, text: str, is_last: bool) -> Answer:
        """Returns what more is now sure. The pieces add up to the same however the text is cut. Calls come last."""


class PlainText:
    def feed(self, text: str, is_last: bool) -> Answer:
        return Answer(text)


class Trimmer:
    """Passes a text on piece by piece, and holds back white space that may turn out to end it."""

    def __init__(self, trims_start: bool) -> None:
        self.trims_start, self.has_begun, self.held = trims_start, False, ""

    def add(self, text: str) -> str:
        text = self.held + text
        text = text.lstrip() if self.trims_start and not self.has_begun else text
        kept = text.rstrip()
        self.held, self.has_begun = text[len(kept) :], self.has_begun or bool(kept)
        return kept


def _as_openai(call: ToolCall, number: int) -> dict[str, Any]:
    base = len(_ID_ALPHABET)
    return {
        "id": "".join(_ID_ALPHABET[number // base**place % base] for place in range(_ID_LENGTH)),
        "type": "function",
        "function": {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)},
    }
