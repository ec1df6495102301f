"""Turns the slots and the media columns of a row that a format has read into marks, and lists what they stand for."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import replace

from finetune_worker.data import column_templates
from finetune_worker.data.columns import Columns, is_empty
from finetune_worker.data.formats import media_columns, placeholders
from finetune_worker.data.formats.media_cells import MAX_ITEMS
from finetune_worker.data.formats.media_columns import Found
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.items import MARK, Media, MediaKind, mark
from finetune_worker.data.media.locating import Reader, plain_path, require_size
from finetune_worker.data.media.slots import SLOT, Reference
from finetune_worker.data.rows import (
    AnnotatedAnswer,
    BadRow,
    Chat,
    Completion,
    Example,
    Message,
    PreferencePair,
    Prompt,
    exchange,
)

_KINDS: tuple[MediaKind, ...] = ("image", "audio")
Given = dict[MediaKind, list[Reference]]


class RowMedia:
    """The media of one row. `reader_of` takes a plain path, and the item's name for messages."""

    def __init__(self, columns: Columns, found: Found, reader_of: Callable[[str, str], Reader]) -> None:
        self._columns, self._slots, self._found, self._reader_of = columns, columns.slots, found, reader_of
        self.items: list[Media] = []
        # A pair's two answers share their prompt's items. A file that one sequence has twice is two items.
        self._numbers: dict[tuple[Reference, int], int] = {}

    def marked(self, example: Example) -> Example:
        match example:
            case Chat() | Completion():
                return self._with_marks(example, self._given(example))
            case AnnotatedAnswer():
                return replace(example, answer=self._with_marks(example.answer, self._given(example.answer)))
            case PreferencePair():
                given = self._given(example.chosen)
                chosen = self._with_marks(example.chosen, given)
                given |= media_columns.of_rejected(self._columns)
                return PreferencePair(chosen, self._with_marks(example.rejected, given))
            case Prompt():
                self._refuse_in_prompt(example)
        return example

    def _given(self, example: Chat | Completion) -> Given:
        messages, others = _messages(example), self._found.others
        placed = {kind: name for kind, name in others.items() if placeholders.has_place(messages, kind, self._slots)}
        return media_columns.references(self._columns, self._found.ours | placed)

    def _with_marks(self, example: Chat | Completion, given: Given) -> Chat | Completion:
        messages = _messages(example)
        for message in messages:
            if message["role"] == "assistant" and (inside := self._slots.within(message["content"])):
                raise placeholders.in_answer(inside[0].kind)
        # What has no place goes before the question, so the last one to be put there comes first.
        for kind in reversed(_KINDS):
            if given.get(kind) == [] and placeholders.has_place(messages, kind, self._slots):
                media_columns.require_mapped(self._columns)
            messages = placeholders.filled(messages, kind, given.get(kind), self._slots)
        if not any(SLOT.search(message["content"]) for message in messages):
            self._require_question(given)
            return example
        if MARK.pattern[0] in json.dumps(vars(example), ensure_ascii=False, default=str):
            raise BadRow("the row has media and the noncharacter U+FDD0, which marks where they belong")
        seen: Counter[Reference] = Counter()

        def as_mark(slot: re.Match[str]) -> str:
            (reference,) = self._slots.within(slot[0])
            seen[reference] += 1
            return mark(self._number(reference, seen[reference]))

        messages = [{**message, "content": SLOT.sub(as_mark, message["content"])} for message in messages]
        if isinstance(example, Completion):
            return replace(example, prompt=messages[0]["content"])
        return replace(example, messages=messages)

    def _require_question(self, given: Given) -> None:
        """Rows of text may be among those with files, but not where only its file tells one row from another."""
        prompt = column_templates.of(self._columns.source).get("prompt")
        if given and prompt and not (prompt.names or prompt.reads_whole_row):
            media_columns.require_mapped(self._columns)
            raise BadRow(f"the row has no {NOUNS[next(iter(given))]}, and templates.prompt asks about nothing else")

    def _number(self, reference: Reference, occurrence: int) -> int:
        if (reference, occurrence) not in self._numbers:
            self._numbers[reference, occurrence] = len(self.items)
            self.items.append(self._item(reference))
        return self._numbers[reference, occurrence]

    def _item(self, reference: Reference) -> Media:
        if len(self.items) == MAX_ITEMS:
            raise BadRow(f"the row has more than {MAX_ITEMS:,} pictures and clips")
        kind, source = reference.kind, reference.source
        name = f"{NOUNS[kind]} {1 + sum(item.kind == kind for item in self.items)}"
        if isinstance(source, str):
            return Media(kind, name, self._reader_of(plain_path(source, name), name), source)
        assert source is not None, "every place has been filled"
        require_size(len(source), name)
        return Media(kind, name, lambda: source)

    def _refuse_in_prompt(self, prompt: Prompt) -> None:
        """A column that the prompt does not ask for is left to the rewards."""
        columns, messages = self._columns, _messages(prompt.answered("Yes"))
        kinds = [each.kind for message in messages for each in self._slots.within(message["content"])]
        for kind, name in (self._found.others | self._found.ours).items():
            is_asked_for = columns.is_mapped(name) or placeholders.has_place(messages, kind, self._slots)
            if is_asked_for and not is_empty(columns.peek(name)):
                kinds.append(kind)
        if kinds:
            raise BadRow(
                f"the prompt has a {NOUNS[kinds[0]]}, and the methods that sample (grpo and distill) take only text",
                advice="Use method: sft or dpo",
            )


def _messages(example: Chat | Completion) -> list[Message]:
    return example.messages if isinstance(example, Chat) else exchange(example.prompt, example.completion)
