"""The `unpaired` format: a prompt in any of its forms, one answer, and a label that says whether the answer is good."""

from dataclasses import replace

from finetune_worker.data.columns import Columns, as_number, folded
from finetune_worker.data.formats import alpaca, messages, repeated_prompt, sharegpt
from finetune_worker.data.formats.prompt import context_of
from finetune_worker.data.formats.prompt_completion import text_or_messages
from finetune_worker.data.rows import AnnotatedAnswer, BadRow, Chat, Completion, with_answer

# The second is LLaMA-Factory's.
_LABELS = ("label", "kto_tag")
# In these the answer ends the conversation.
_CONVERSATIONS = {"messages": messages.read, "conversations": sharegpt.read}
COLUMNS = ("completion", "label")
ALTERNATIVES = tuple(
    (answer, label)
    for label in _LABELS
    for answer in ("completion", "output", *_CONVERSATIONS)
    if (answer, label) != COLUMNS
)
_WORDS = dict.fromkeys(("yes", "good", "up", "👍"), True) | dict.fromkeys(("no", "bad", "down", "👎"), False)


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


def _label(columns: Columns) -> bool:
    column = next(filter(columns.__contains__, _LABELS))
    value = columns.get(column)
    if isinstance(value, str) and folded(value) in _WORDS:
        return _WORDS[folded(value)]
    # Products store a thumb down as 0 or as -1.
    if (number := as_number(value)) not in (1, 0, -1):
        raise BadRow(
            f"the column {columns.name_in_file(column)} should be true or false, or 1 or 0",
            private=f"It is {value!r:.100}",
            advice="Fix the row, or make a label of a score with templates: {label: '{{ stars | int > 3 }}'}",
        )
    return number == 1
