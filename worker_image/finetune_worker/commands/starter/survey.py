"""Reads a source's rows as the job will, up to their tokens, and sums up what the job's settings depend on."""

import json
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field

from finetune_worker.commands.starter.sampling import Cells, records
from finetune_worker.common.errors import InvalidData
from finetune_worker.data.discovery import FoundSource
from finetune_worker.data.files.records import SET_ENCODING
from finetune_worker.data.formats import ExampleReader
from finetune_worker.data.media.items import Media, MediaKind
from finetune_worker.data.rows import (
    AnnotatedAnswer,
    BadRow,
    Chat,
    Completion,
    Example,
    Message,
    PreferencePair,
    Prompt,
    Task,
    Text,
    exchange,
)
from finetune_worker.data.sources import reason_to_skip
from finetune_worker.data.tokenization import supervised_turns
from finetune_worker.data.warnings import DataWarnings

# Reading this much takes a few seconds.
_MAX_ROWS, _MAX_BYTES = 50_000, 2**26
# A chat template adds up to about this many tokens to each message, and to a row with a system prompt of its own.
_TOKENS_PER_MESSAGE, _TOKENS_PER_ROW = 24, 64
# Most models take no more for a picture or a clip.
_TOKENS_PER_ITEM = 1500


@dataclass
class Survey:
    rows: int = 0
    invalid: int = 0
    first_invalid: str = ""
    is_whole: bool = True
    hashes: set[int] = field(default_factory=set)
    # No token is shorter than a byte, so this bounds the tokens of a row that is not a document.
    longest_row: int = 0
    all_bytes: int = 0
    document_bytes: int = 0
    has_chats: bool = False
    has_tools: bool = False
    has_reasoning: bool = False
    # These are about each row's last answer.
    answer_bytes: list[int] = field(default_factory=list)
    json_answers: int = 0
    tool_calls: int = 0
    # How many of the rated rows are desirable, and how many are not.
    labels: Counter[bool] = field(default_factory=Counter)
    media_kinds: set[MediaKind] = field(default_factory=set)
    # These are hashes of the texts that the rows with media ask with.
    questions: set[int] = field(default_factory=set)

    def add(self, example: Example, media: list[Media]) -> None:
        self.rows += 1
        files = [item.path or item.read() for item in media]
        self.hashes.add(hash((written := repr(example), *files)))
        self.media_kinds.update(item.kind for item in media)
        if isinstance(example, Text):
            self.document_bytes += len(example.text.encode())
        self.all_bytes += len(written) + sum(map(len, files))
        for exchanged in _exchanges(example):
            self._add_exchange(exchanged, len(media))
        if isinstance(example, AnnotatedAnswer):
            self.labels[example.annotations["label"]] += 1
        if isinstance(example, Chat | Completion):
            self._add_answer(next(turn for turn in reversed(_messages(example)) if turn["role"] == "assistant"))

    def _add_exchange(self, example: Chat | Completion, items: int) -> None:
        messages, tools = _messages(example), example.tools if isinstance(example, Chat) else None
        self.has_chats |= isinstance(example, Chat)
        self.has_tools |= bool(tools) or any("tool_calls" in turn or turn["role"] == "tool" for turn in messages)
        self.has_reasoning |= any("reasoning_content" in turn for turn in messages)
        size = sum(_size(turn) + _TOKENS_PER_MESSAGE for turn in messages) + len(str(tools or "").encode())
        if items:
            self.questions.add(hash(tuple(turn["content"] for turn in messages if turn["role"] == "user")))
            size += items * _TOKENS_PER_ITEM
        self.longest_row = max(self.longest_row, size + _TOKENS_PER_ROW * (4 if tools else 1))

    def _add_answer(self, answer: Message) -> None:
        self.answer_bytes.append(_size(answer))
        self.tool_calls += "tool_calls" in answer
        if answer["content"].lstrip().startswith(("{", "[")):
            with suppress(ValueError, RecursionError):
                json.loads(answer["content"])
                self.json_answers += 1


def example_of(cells: Cells | BadRow, reader: ExampleReader) -> Example:
    """Raises BadRow for a row that the job would refuse with any model."""
    if isinstance(cells, BadRow):
        raise cells
    try:
        example = reader.read(cells)
    except RecursionError:
        raise BadRow("the row is nested too deeply") from None
    for exchanged in _exchanges(example):
        if isinstance(exchanged, Chat):
            supervised_turns(exchanged, False, DataWarnings())
    return example


def survey(found: FoundSource, stop_token: str) -> Survey:
    result, warnings = Survey(), DataWarnings()
    reader = ExampleReader(found.source, found.field, warnings, found.media_files)
    for cells in records(found, warnings, reader):
        if result.rows + result.invalid == _MAX_ROWS or result.all_bytes > _MAX_BYTES:
            result.is_whole = False
            break
        try:
            result.add(_without_token(example_of(cells, reader), stop_token), reader.media)
        except BadRow as problem:
            # Skipping such rows would leave out just those that have an accent.
            if problem.advice == SET_ENCODING:
                raise InvalidData(reason_to_skip(warnings.where, problem)) from None
            result.invalid += 1
            result.first_invalid = result.first_invalid or reason_to_skip(warnings.where, problem)
    return result


def _without_token(example: Example, stop_token: str) -> Example:
    turns = (turn for exchanged in _exchanges(example) for turn in _messages(exchanged))
    if stop_token and any(stop_token in turn["content"] for turn in turns):
        raise BadRow(f"the row spells the model's stop token {stop_token}, which would end the turn there")
    return example


def _exchanges(example: Example) -> list[Chat | Completion]:
    match example:
        case PreferencePair():
            return [example.chosen, example.rejected]
        case AnnotatedAnswer():
            return [example.answer]
        case Prompt():
            return [example.answered("Yes")]
        case Text() | Task():
            return []
    return [example]


def _messages(example: Chat | Completion) -> list[Message]:
    return example.messages if isinstance(example, Chat) else exchange(example.prompt, example.completion)


def _size(message: Message) -> int:
    parts = (message["content"], message.get("reasoning_content", ""), str(message.get("tool_calls", "")))
    return sum(len(part.encode(errors="replace")) for part in parts)
