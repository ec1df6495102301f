"""Parses an answer with transformers, for a tokenizer whose `response_template` describes its model's format."""

from contextlib import suppress
from typing import Any

from finetune_worker.data.tool_calls import function_of
from finetune_worker.serving.answer_parser import Markers
from finetune_worker.serving.answers import Answer, Trimmer
from finetune_worker.serving.call_styles import ToolCall
from finetune_worker.serving.tool_call_parsing import is_valid

_CONTENT, _CALLS = "content", "tool_calls"
_REASONING = ("reasoning_content", "thinking", "reasoning")
_DELIMITERS = ("open", "open_pattern", "close", "close_pattern")
# The parser raises these for what does not fit its template.
MISFITS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)


class ResponseTemplateParser:
    """The text is streamed through a copy of the template that only finds the parts, and so cannot fail on one.

    transformers keeps only the last of several texts, and raises for a malformed call. Here neither loses anything.
    """

    def __init__(self, tokenizer: Any, markers: Markers, prompt: str, tools: list[Any] | None) -> None:
        self._tokenizer, self._markers, self._prompt, self._tools = tokenizer, markers, prompt, tools
        template = tokenizer.response_template
        # A pattern may have named groups only in a field that has a transform.
        fields = {
            name: {"transform": {"text": "{content}"}, **{key: field[key] for key in _DELIMITERS if key in field}}
            for name, field in template["fields"].items()
        }
        self._stream = tokenizer.get_response_parser({**template, "fields": fields}, prefix=prompt)
        self._content, self._reasoning = Trimmer(True), Trimmer(True)
        self._unsure = {_CONTENT: "", _REASONING[0]: ""}
        self._text = ""
        # The text of each part before the first call, and the content that follows that call.
        self._before_calls, self._after_calls, self._has_calls = [""], "", False

    def feed(self, text: str, is_last: bool) -> Answer:
        self._text += text
        piece = Answer()
        for event in self._stream.feed(text) + (self._stream.finalize()[1] if is_last else []):
            field, chunk = event["field"], event.get("text", "")
            self._has_calls |= field == _CALLS
            if self._has_calls:
                self._after_calls += chunk if field == _CONTENT else ""
            elif event["type"] == "region_open":
                self._before_calls.append("")
            else:
                self._before_calls[-1] += chunk
                self._unsure[_REASONING[0] if field in _REASONING else _CONTENT] += chunk
        piece.reasoning = self._reasoning.add(self._without_special(_REASONING[0], is_last))
        piece.content = self._content.add(self._without_special(_CONTENT, is_last))
        if is_last and self._has_calls:
            piece.calls = self._calls()
            after = self._markers.special_pattern.sub("", self._after_calls)
            piece.content += self._content.add(after if piece.calls else self._from_first_call())
        return piece

    def _without_special(self, field: str, is_last: bool) -> str:
        pieces, self._unsure[field] = self._markers.split(self._unsure[field], is_last)
        return "".join(piece for piece in pieces if piece not in self._markers.special)

    def _calls(self) -> list[ToolCall]:
        with suppress(*MISFITS):
            message = self._tokenizer.parse_response(self._text, prefix=self._prompt, tools=self._tools)
            calls = [ToolCall(each["name"], each["arguments"]) for each in map(function_of, message[_CALLS])]
            return calls if self._tools and all(map(is_valid, calls)) else []
        return []

    def _from_first_call(self) -> str:
        position = 0
        for part in self._before_calls:
            position = max(position, self._text.find(part, position) + len(part))
        return self._text[position:]
