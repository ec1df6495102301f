"""Splits what a model writes into reasoning, content and tool calls, as it is being written."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from finetune_worker.data.encoder import token_pattern
from finetune_worker.serving.answers import Answer, Trimmer
from finetune_worker.serving.call_styles import HARMONY_OPENER, STYLES, ToolCall
from finetune_worker.serving.reasoning import (
    BLOCKS,
    CALL_HEADER,
    HEADER_END,
    HEADER_START,
    MESSAGE_ENDS,
    REASONING_HEADER,
)
from finetune_worker.serving.tool_call_parsing import Malformed, split_calls

# gpt-oss's opener counts only in a header.
_CALL_OPENERS = STYLES.keys() - {HARMONY_OPENER}
_CUT_OFF_HEADER = re.compile(r"(<\|start\|>\w{0,9})?(<\|channel\|>\w{0,10})?")


class Markers:
    """The texts that mean something in an answer: a tokenizer's special tokens, and what opens and closes a part."""

    def __init__(self, special: Iterable[str]) -> None:
        self.special = frozenset(special)
        self.special_pattern = token_pattern(list(self.special))
        markers = {*self.special, *BLOCKS, *BLOCKS.values(), *_CALL_OPENERS}
        self._pattern = token_pattern(list(markers))
        self._starts = {marker[:length] for marker in markers for length in range(1, len(marker))}
        self._longest = max(map(len, markers))

    def split(self, text: str, is_last: bool) -> tuple[list[str], str]:
        """Returns the markers and the texts between them, and the end of the text if a marker may be starting there."""
        pieces, position, end = list[str](), 0, len(text) if is_last else self._sure_length(text, 0)
        for found in self._pattern.finditer(text):
            if found.start() >= end:
                break
            pieces += [text[position : found.start()], found[0]]
            position = found.end()
            end = end if position <= end else self._sure_length(text, position)
        return [piece for piece in (*pieces, text[position:end]) if piece], text[end:]

    def _sure_length(self, text: str, position: int) -> int:
        starts = range(max(position, len(text) - self._longest), len(text))
        return next((start for start in starts if text[start:] in self._starts), len(text))


class AnswerParser:
    """Knows the common formats by their markers. `schemas` has the parameters of the tools that may be called.

    From the start of a call on, the text is held until it ends, so that a malformed call can still be sent as text.
    """

    def __init__(self, markers: Markers, prompt_end: str, schemas: Mapping[str, Any], keeps_special: bool) -> None:
        self._markers, self._schemas = markers, schemas
        self._hidden = frozenset() if keeps_special else markers.special
        self._has_headers = HEADER_END in markers.special and prompt_end.endswith(HEADER_START)
        prompt_end = prompt_end.rstrip()
        self._closers = [closer for opener, closer in BLOCKS.items() if prompt_end.endswith(opener)]
        self._has_reasoned = prompt_end.endswith(tuple(BLOCKS.values()))
        self._content, self._reasoning = Trimmer(self._has_reasoned), Trimmer(True)
        self._unsure, self._held, self._piece = "", list[str](), Answer()
        self._take: Callable[[str], None] = self._in_content
        if self._has_headers or self._closers:
            self._take = self._in_header if self._has_headers else self._in_reasoning

    def feed(self, text: str, is_last: bool) -> Answer:
        self._piece = Answer()
        pieces, self._unsure = self._markers.split(self._unsure + text, is_last)
        for piece in pieces:
            self._take(piece)
        if is_last:
            self._finish()
        return self._piece

    def _in_content(self, text: str) -> None:
        is_first = not (self._content.has_begun or self._has_headers)
        if self._has_headers and text in MESSAGE_ENDS:
            self._take = self._in_header
        elif is_first and text in BLOCKS and not self._has_reasoned:
            self._take, self._closers, self._content.held = self._in_reasoning, [BLOCKS[text]], ""
        elif self._schemas and (text in _CALL_OPENERS or (is_first and text.lstrip().startswith("{"))):
            self._take, self._held = self._in_calls, [text]
        elif text not in self._hidden:
            self._piece.content += self._content.add(text)

    def _in_reasoning(self, text: str) -> None:
        if text in self._closers:
            self._take = self._in_header if self._has_headers else self._in_content
            self._has_reasoned = self._content.trims_start = True
            self._reasoning.held = "\n"
        elif text not in self._hidden:
            self._piece.reasoning += self._reasoning.add(text)

    def _in_header(self, text: str) -> None:
        self._held.append(text)
        if text != HEADER_END:
            return
        if CALL_HEADER.search(header := "".join(self._held)):
            self._take = self._in_calls
        elif REASONING_HEADER.search(header):
            self._take, self._held, self._closers = self._in_reasoning, [], list(MESSAGE_ENDS)
        else:
            self._take, self._held = self._in_content, []

    def _in_calls(self, text: str) -> None:
        self._held.append(text)

    def _finish(self) -> None:
        held = "".join(self._held)
        if self._take == self._in_header and _CUT_OFF_HEADER.fullmatch(held):
            held = ""
        texts = list(self._texts_around_calls(held)) if held else []
        self._content.trims_start |= bool(self._piece.calls)
        self._piece.content += self._content.add("".join(texts)) + ("" if self._piece.calls else self._content.held)

    def _texts_around_calls(self, text: str) -> Iterator[str]:
        if self._take == self._in_calls and not self._schemas:
            yield text
            return
        for part in split_calls(text, self._schemas) if self._schemas else [text]:
            if isinstance(part, ToolCall):
                self._piece.calls.append(part)
            elif isinstance(part, Malformed):
                yield part.text
            else:
                yield self._markers.special_pattern.sub("", part) if self._hidden else part
