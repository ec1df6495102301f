"""The `unpaired` format: a prompt in any of its forms, one answer, and a label that says whether the answer is good."""

import re
from dataclasses import replace

from finetune_worker.data.columns import Columns, as_number, folded
from finetune_worker.data.formats import alpaca, messages, repeated_prompt, sharegpt
from finetune_worker.data.formats.prompt import context_of
from finetune_worker.data.formats.prompt_completion import text_or_messages
from finetune_worker.data.rows import AnnotatedAnswer, BadRow, Chat, Completion, with_answer

# The second is LLaMA-Factory's.
LABELS = ("label", "kto_tag")
# In these the answer ends the conversation.
_CONVERSATIONS = {"messages": messages.read, "conversations": sharegpt.read}
COLUMNS = ("completion", "label")
ALTERNATIVES = tuple(
    (answer, label)
    for label in LABELS
    for answer in ("completion", "output", *_CONVERSATIONS)
    if (answer, label) != COLUMNS
)
# Each pair has the desirable label first. PostgreSQL exports t and f, and a spreadsheet has its own language's words.
_WORD_PAIRS = (
    *("yes no", "y n", "t f", "good bad", "up down", "thumbsup thumbsdown", "👍 👎", "like dislike"),
    *("positive negative", "desirable undesirable", "wahr falsch", "vrai faux", "verdadero falso"),
)
_WORDS = {word: not index for pair in _WORD_PAIRS for index, word in enumerate(pair.split())}
# Between words, and after an emoji as its skin tone or its style.
_IGNORED = re.compile(r"[-_ \U0001f3fb-\U0001f3ff\ufe0f]")
# Products store a thumb down as 0 or as -1.
_NUMBERS: dict[float | None, bool] = {1: True, 0: False, -1: False}


def read(columns: Columns) -> AnnotatedAnswer:
    return AnnotatedAnswer(_answer(columns), {"label": _label(columns)})


def _answer(columns: Columns) -> Chat | Completion:
    # A column that the source maps comes first.
    column = max(filter(columns.__contains__, ("completion", *_CONVERSATIONS, "output")), key=columns.is_mapped)
    if column in _CONVERSATIONS:
        return _last_answer(_CONVERSATIONS[column](columns))
    answer = text_or_messages(columns, column, f"the {column}")
    if not (answer.strip() if isinstance(answer, str) else answer):
        raise BadRow(f"the {column} is empty, so there is no answer for the label to rate")
    if isinstance(answer, list) and answer[0]["role"] != "assistant":
        repeated_prompt.warn_if_lost(columns, answer, f"the {column} is a whole conversation")
        return _last_answer(Chat(answer))
    if column == "output" and "instruction" in columns:
        return with_answer(alpaca.context_of(columns), answer)
    _, context = context_of(columns, [answer if isinstance(answer, str) else answer[-1]["content"]])
    return with_answer(context, answer)


def _last_answer(chat: Chat) -> Chat | Completion:
    """The label rates all that the assistant did after the user's last message, and none of its earlier answers."""
    asked = max((index for index, turn in enumerate(chat.messages) if turn["role"] == "user"), default=-1) + 1
    if not any(turn["role"] == "assistant" for turn in chat.messages[asked:]):
        raise BadRow("the conversation does not end with an assistant's answer for the label to rate")
    return with_answer(replace(chat, messages=chat.messages[:asked]), chat.messages[asked:])


def as_label(value: object) -> bool | None:
    """Returns whether a cell rates an answer as desirable, or None if it is no such rating."""
    if (number := as_number(value)) is None and isinstance(value, str):
        return _WORDS.get(_IGNORED.sub("", folded(value)))
    return _NUMBERS.get(number)


def _label(columns: Columns) -> bool:
    column = next(filter(columns.__contains__, LABELS))
    if (label := as_label(value := columns.get(column))) is None:
        raise BadRow(
            f"the column {columns.name_in_file(column)} should be true or false, or 1 or 0",
            private=f"It is {value!r:.100}",
            advice="Fix the row, or make a label of a score with templates: {label: '{{ stars | int > 3 }}'}",
        )
    if not label:
        _warn_of_three_ratings(columns, as_number(value))
    return label


def _warn_of_three_ratings(columns: Columns, number: float | None) -> None:
    warnings = columns.warnings
    warnings.seen.add((warnings.file, "label", number))
    if {(warnings.file, "label", each) for each in (0, -1)} <= warnings.seen:
        warnings.add(
            "the labels have both 0 and -1, and both count as undesirable. If 0 means unrated, remove its rows"
        )
