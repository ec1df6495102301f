"""The prompts of the held-out rows with their expected answers, which `evaluation.metrics` has the model answer.

They are a file beside the tokenised data, and made apart from it, since the metrics may be added in mid-run.
"""

import json
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from itertools import chain
from typing import Any

import numpy as np

from finetune_api.what import Source
from finetune_worker.common.errors import DataChanged, InvalidData
from finetune_worker.data.columns import ABSENT, look_up
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.discovery import FoundSource
from finetune_worker.data.embedded import TypedNumber, turns_or_text
from finetune_worker.data.formats import ExampleReader, for_method
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.items import MediaSpan
from finetune_worker.data.media.loading import MediaLoader
from finetune_worker.data.media.readable import with_placeholders, without_files
from finetune_worker.data.rows import (
    AnnotatedAnswer,
    BadRow,
    Chat,
    Completion,
    Example,
    PreferencePair,
    Prompt,
    Row,
    Task,
)
from finetune_worker.data.source_rows import SourceRow
from finetune_worker.data.sources import SourceReader
from finetune_worker.data.warnings import DataWarnings
from finetune_worker.run.checksums import verified, with_checksum
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

# A row that is only a prompt may have its answer in one of these columns.
ANSWER_COLUMNS = ("completion", "output", "expected", "answer", "solution")
_CONVERSATION_COLUMNS = ("messages", "conversations", "contents")


@dataclass(frozen=True)
class HeldOutPrompt:
    # The row's file and line.
    where: str
    ids: list[int]
    # The prompt as text, or as messages if the row has those.
    prompt: Any
    # The text of the row's last answer. It is None if the row has no answer, or one with tool calls.
    expected: str | None
    # The tokens that training would teach for that answer.
    expected_ids: list[int]
    columns: dict[str, Any]
    # The pictures and clips among `ids`, whose bytes are in the dataset's media.
    media: tuple[MediaSpan, ...] = ()


class PromptReader(SourceReader):
    """Reads the same rows as for training, and remembers what the latest was made from."""

    def _tokenize(self, read: SourceRow) -> tuple[Example, Row]:
        example, row = super()._tokenize(read)
        self._latest, self._as_sft.file, self._as_prompt.file = (read.columns, example, row), read.file, read.file
        return example, row

    def prompts(self, sources: list[FoundSource], held_out: Dataset) -> list[HeldOutPrompt]:
        """Returns a prompt for each held-out row, in their order."""
        self._loader = MediaLoader(self._example_tokenizer.processor, held_out.media)
        # The rows of data.eval are the last of those stored, so the training sources need not be read again.
        read = [found for found in sources if found.split == "eval"] or sources
        wanted = None if read is not sources else set(held_out.stored_indices)
        made = [
            self._prompt(found, kept) if wanted is None or index in wanted else None
            for index, (found, kept) in enumerate(chain.from_iterable(map(self._once_for_each_row, read)))
        ]
        first = held_out.stored_rows - len(made)
        chosen = [made[index - first] if index >= first >= 0 else None for index in held_out.stored_indices]
        if None in chosen or (wanted is not None and first):
            raise InvalidData(
                "The held-out rows were tokenised by an earlier release, which read them differently, so "
                "evaluation.metrics cannot be added to this run. Set it in a new job with continueFrom."
            )
        prompts = list(filter(None, chosen))
        for index, prompt in enumerate(prompts):
            if any(span.key not in held_out.media_paths(index) for span in prompt.media):
                raise DataChanged(f"{prompt.where}: the row's media changed while they were read.")
        return prompts

    def _once_for_each_row(self, found: FoundSource) -> Iterator[tuple[FoundSource, Row]]:
        # A prompt's row may also be one for sft, and then has its answer where that format has.
        self._as_sft = ExampleReader(found.source.model_copy(update={"format": "auto"}), found.field, DataWarnings())
        self._as_prompt = ExampleReader(for_method(found.source, "grpo"), found.field, DataWarnings())
        return ((found, kept) for kept in self.rows(found))

    def _prompt(self, found: FoundSource, kept: Row) -> HeldOutPrompt:
        """`kept` is what truncation has left of the latest row. The prompt is made of the whole row."""
        (record, example, row), where = self._latest, self.warnings.where
        columns = {name: value for name, value in record.items() if value is not NotImplemented}
        if isinstance(example, PreferencePair):
            example, row = example.chosen, row[:1]
        if isinstance(example, AnnotatedAnswer):
            example = example.answer
        if isinstance(example, Task):
            example, row = self._prompt_of_task(record)
        if isinstance(example, Prompt):
            if not (answered := self._with_own_answer(example, record)):
                prompt, expected = _prompt_alone(example, record, found.source)
                return HeldOutPrompt(where, row[0].ids.tolist(), prompt, expected, [], columns)
            example, row = answered
        if not isinstance(example, Chat | Completion):
            raise InvalidData(
                f"{where}: the row is plain text, so it has no prompt for evaluation.metrics to answer. "
                "Hold out rows with a prompt and an answer, or remove evaluation.metrics."
            )
        ids, supervised = row[-1].ids, row[-1].supervised
        start = int(np.flatnonzero(supervised[1:] & ~supervised[:-1])[-1]) + 1
        prompt, expected = _prompt_and_answer(example, record, found.source)
        if self.media:
            prompt = with_placeholders(prompt, [item.media.kind for item in self.media])
            columns = without_files(columns, found.source)
        media = tuple(span for span in row[-1].media if span.end <= start)
        _require_kept(media, kept, where)
        return HeldOutPrompt(where, ids[:start].tolist(), prompt, expected, ids[start:].tolist(), columns, media)

    def _prompt_of_task(self, record: dict[str, Any]) -> tuple[Example, Row]:
        try:
            example = self._as_prompt.read(record)
            return example, self._example_tokenizer.tokenize(example, DataWarnings())
        except BadRow:
            raise InvalidData(
                f"{self.warnings.where}: the row has no prompt for evaluation.metrics, which the model answers without "
                "the agent. Give the held-out rows one, or remove evaluation.metrics: the agent's reward is evaluated "
                "in any case."
            ) from None

    def _with_own_answer(self, prompt: Prompt, record: dict[str, Any]) -> tuple[Example, Row] | None:
        with suppress(BadRow):
            example = self._as_sft.read(record)
            # A prompt's row may name a picture that only its rewards get.
            if self._as_sft.media:
                return None
            if isinstance(example, Chat):
                # The conversation has to end with the answer to this very prompt.
                asked = len(prompt.context.messages) if isinstance(prompt.context, Chat) else 1
                end = asked if example.prefill else asked + 1
                if len(example.messages) < end or example.messages[end - 1]["role"] != "assistant":
                    return None
                example = replace(example, messages=example.messages[:end])
            if isinstance(example, Chat | Completion):
                return example, self._example_tokenizer.tokenize(example, DataWarnings())
        return None


def _require_kept(media: tuple[MediaSpan, ...], kept: Row, where: str) -> None:
    """The run folder has only the files that are among a stored row's tokens."""
    keys = {span.key for sequence in kept for span in sequence.media}
    if lost := next((span for span in media if span.key not in keys), None):
        raise InvalidData(
            f"{where}: truncation cuts off a {NOUNS[lost.kind]} that evaluation.metrics needs for the row's last "
            "answer. Raise data.maxLength, or set data.overlong: skip."
        )


def _prompt_and_answer(example: Chat | Completion, record: dict[str, Any], source: Source) -> tuple[Any, str | None]:
    if isinstance(example, Completion):
        return example.prompt, example.completion
    messages = example.messages
    last = max(index for index, each in enumerate(messages) if each["role"] == "assistant" and each.get("weight", 1))
    begun = example.prefill.text if example.prefill and example.prefill.turn == last else ""
    before = [*messages[:last], *([{"role": "assistant", "content": begun}] if begun else [])]
    expected = None if "tool_calls" in messages[last] else messages[last]["content"].removeprefix(begun)
    return _in_shape_of_row(before, record, source), expected


def _prompt_alone(example: Prompt, record: dict[str, Any], source: Source) -> tuple[Any, str | None]:
    context = example.context
    prompt = context if isinstance(context, str) else _in_shape_of_row(context.messages, record, source)
    answer = next((cell for column in ANSWER_COLUMNS if (cell := _cell(record, source, column)) is not None), None)
    if isinstance(answer, TypedNumber):
        return prompt, answer.text
    return prompt, answer if answer is None or isinstance(answer, str) else json.dumps(answer, default=str)


def _in_shape_of_row(messages: list[dict[str, Any]], record: dict[str, Any], source: Source) -> Any:
    """Returns the user's last text for a row whose prompt is text, even if a system prompt has made a chat of it."""
    cells = {column: _cell(record, source, column) for column in ("prompt", "instruction", *_CONVERSATION_COLUMNS)}
    is_text = "prompt" in source.templates or isinstance(turns_or_text(cells["prompt"] or cells["instruction"]), str)
    is_mapped = not {"prompt", "instruction"}.isdisjoint([*source.columns, *source.templates])
    if is_text and (is_mapped or not any(cells[column] for column in _CONVERSATION_COLUMNS)):
        return next((each["content"] for each in reversed(messages) if each["role"] == "user"), "")
    return [{key: value for key, value in each.items() if key != "weight"} for each in messages]


def _cell(record: dict[str, Any], source: Source, column: str) -> Any:
    value = look_up(record, source.columns.get(column, column))
    return None if value is ABSENT else value


def file_name(key: str) -> str:
    return f"data/{key}-prompts.json"


def _as_stored(prompt: HeldOutPrompt) -> dict[str, Any]:
    fields = vars(prompt) | {"media": list(map(asdict, prompt.media))}
    # An earlier release refuses a field that it does not know.
    return {name: value for name, value in fields.items() if value or name != "media"}


def _from_stored(fields: dict[str, Any]) -> HeldOutPrompt:
    return replace(HeldOutPrompt(**fields), media=tuple(MediaSpan(**span) for span in fields.get("media", ())))


def write_prompts(store: Store, key: str, prompts: list[HeldOutPrompt]) -> None:
    # A cell may hold what JSON cannot, such as a date.
    content = json.loads(json.dumps(list(map(_as_stored, prompts)), default=str))
    store.write(file_name(key), with_checksum({"prompts": content}, indent=None))


def read_prompts(store: Store, key: str) -> list[HeldOutPrompt] | None:
    """Returns None if they have not been made, or are damaged."""
    try:
        return list(map(_from_stored, verified(store.read(file_name(key)))["prompts"]))
    except FileNotFoundError:
        return None
    except ValueError:
        log.warning("%s is damaged, so it is made again from its sources.", store.uri(file_name(key)))
        return None
