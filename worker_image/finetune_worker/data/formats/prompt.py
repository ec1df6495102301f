"""The `prompt` format: what the model answers in a rollout, as text, as a conversation or as Alpaca's columns."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from finetune_worker.data.columns import Columns, as_list, folded
from finetune_worker.data.formats import alpaca, gemini, messages, prompt_completion, sharegpt
from finetune_worker.data.formats.conversation import read_messages
from finetune_worker.data.formats.tools import read_tools
from finetune_worker.data.rows import BadRow, Chat, Message, Prompt, is_open_answer

# OpenAI's preference rows have their prompt here.
_REQUEST = "input.messages"


def _request(columns: Columns) -> Chat:
    turns = read_messages(columns.get(_REQUEST), columns.warnings, slots=columns.slots)
    mapped = prompt_completion.with_mapped_columns(columns, turns)
    return Chat(mapped.messages, mapped.tools or read_tools(columns.get("input.tools")))


_READERS: dict[str, Callable[[Columns], Chat | str]] = {
    "prompt": prompt_completion.context_of,
    "instruction": alpaca.context_of,
    "messages": messages.read,
    "conversations": sharegpt.read,
    "contents": gemini.read,
    _REQUEST: _request,
}
COLUMNS = ("prompt",)
ALTERNATIVES = tuple((column,) for column in _READERS if column not in COLUMNS)


def read(columns: Columns) -> Prompt:
    column, context, left_out = _read_context(columns, ())
    given = alpaca.prompt_of(columns) if column == "instruction" else _without_last(columns.get(column), left_out)
    others = columns.without("prompt")
    return Prompt(context, {**others, "prompt": given})


def context_of(columns: Columns, answers: Sequence[str] = ()) -> tuple[str, Chat | str]:
    """Returns the name of the prompt's column, and the prompt. `answers` are the texts of a pair's answers."""
    return _read_context(columns, answers)[:2]


def _without_last(turns: Any, count: int) -> Any:
    """Takes the turns that the model does not see off a cell, which otherwise stays as the row has it."""
    if not count:
        return turns
    kept = as_list(turns, "the prompt", "messages")[:-count]
    return json.dumps(kept, ensure_ascii=False, default=str) if isinstance(turns, str) else kept


def _read_context(columns: Columns, answers: Sequence[str]) -> tuple[str, Chat | str, int]:
    """Also returns the number of turns that are left out at the end."""
    # A column that the source maps comes first.
    column = next(filter(columns.__contains__, sorted(_READERS, key=columns.is_mapped, reverse=True)), None)
    if not column:
        names = ", ".join(map(columns.name_in_file, _READERS))
        raise BadRow(f"the row has no prompt, which is in one of the columns {names}")
    context = _READERS[column](columns)
    if isinstance(context, Chat):
        turns = _up_to_the_answer(context.messages, columns, column, answers)
        return column, Chat(turns, context.tools), len(context.messages) - len(turns)
    if not context.strip():
        raise BadRow("the prompt is empty, so there is nothing to answer")
    return column, context, 0


def _up_to_the_answer(turns: list[Message], columns: Columns, column: str, answers: Sequence[str]) -> list[Message]:
    """Leaves out the answer that ends a whole conversation, and keeps the start of an answer that ends a prompt."""
    asked = [index for index, message in enumerate(turns) if message["role"] in ("user", "tool")]
    if not asked:
        raise BadRow("the prompt has no user's message, so there is nothing to answer")
    first = next((index for index in range(asked[-1], len(turns)) if turns[index]["role"] == "assistant"), None)
    if first is None or turns[-1]["content"] in filter(None, answers):
        return turns[:first]
    is_conversation = folded(columns.name_in_file(column)) in ("messages", "conversations")
    is_prompt = column in ("prompt", _REQUEST) and not is_conversation
    # Mistral marks the start of an answer with `prefix`.
    if first == len(turns) - 1 and is_open_answer(turns[-1]) and (is_prompt or turns[-1].get("prefix") is True):
        return turns
    if answers or is_prompt:
        columns.warnings.add(
            "the assistant's turn at the end of the prompt is left out. "
            "Only one turn of text at the end of the column prompt is continued"
        )
    return turns[:first]
