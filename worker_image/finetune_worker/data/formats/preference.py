"""The `preference` format: a prompt in any of its forms, a chosen answer and a rejected one."""

from finetune_worker.data.columns import Columns
from finetune_worker.data.formats import bedrock, gemini, messages, repeated_prompt
from finetune_worker.data.formats.conversation import read_answer, read_messages
from finetune_worker.data.formats.prompt import context_of
from finetune_worker.data.formats.prompt_completion import text_or_messages, with_mapped_columns
from finetune_worker.data.rows import BadRow, Chat, Message, PreferencePair, with_answer

COLUMNS = ("chosen", "rejected")
_ANSWER_COLUMNS = (
    COLUMNS,
    ("preferred_output", "non_preferred_output"),  # OpenAI, Together and Fireworks
    ("chosen_messages", "rejected_messages"),  # LLaMA-Factory
    ("chosen_response", "rejected_response"),
    ("messages", "rejected_messages"),  # ms-swift
)
# In these the prompt and an answer, or both answers, share a column.
_SWIFT, _GEMINI = ("messages", "rejected_response"), ("contents", "completions")
ALTERNATIVES = (*_ANSWER_COLUMNS[1:], _SWIFT, _GEMINI)
SHAPED_COLUMNS = ("messages",)

Answer = str | list[Message]


def has_own_shape(columns: Columns) -> bool:
    """Bedrock's pairs have both answers in their last message."""
    return bedrock.has_candidates(columns)


def read(columns: Columns) -> PreferencePair:
    context, chosen, rejected = _context_and_answers(columns)
    for answer, name in ((chosen, "chosen"), (rejected, "rejected")):
        if not (answer.strip() if isinstance(answer, str) else answer):
            raise BadRow(f"the {name} answer is empty")
    if isinstance(chosen, list) and isinstance(rejected, list) and chosen[0]["role"] != "assistant":
        repeated_prompt.warn_if_lost(columns, chosen, "chosen and rejected are whole conversations")
        last = min(len(chosen), len(rejected)) - 1
        shared = next((index for index in range(last) if chosen[index] != rejected[index]), last)
        context = with_mapped_columns(columns, chosen[:shared])
        chosen, rejected = chosen[shared:], rejected[shared:]
        # An assistant's turn that both share is a finished one, so it must not be continued.
        while shared > 1 and context.messages[-1]["role"] == "assistant":
            chosen, rejected = ([{**context.messages[-1], "weight": 0}, *answer] for answer in (chosen, rejected))
            context, shared = Chat(context.messages[:-1], context.tools), shared - 1
    elif context is None:
        texts = [answer if isinstance(answer, str) else answer[-1]["content"] for answer in (chosen, rejected)]
        _, context = context_of(columns, texts)
    if any(isinstance(answer, list) and answer[0]["role"] != "assistant" for answer in (chosen, rejected)):
        raise BadRow("chosen and rejected should differ first in an assistant's turn, as answers to one prompt do")
    return PreferencePair(with_answer(context, chosen), with_answer(context, rejected))


def _context_and_answers(columns: Columns) -> tuple[Chat | str | None, Answer, Answer]:
    """The context is None if it is in a column of its own."""
    warnings = columns.warnings
    for chosen, rejected in _ANSWER_COLUMNS:
        if chosen in columns and rejected in columns:
            return None, _answer(columns, chosen, "chosen"), _answer(columns, rejected, "rejected")
    if all(column in columns for column in _SWIFT):
        chat = messages.read(columns)
        return Chat(chat.messages[:-1], chat.tools), chat.messages[-1:], _answer(columns, _SWIFT[1], "rejected")
    if all(column in columns for column in _GEMINI):
        better, worse = (read_answer(turn, "a completion", warnings) for turn in gemini.split_completions(columns))
        return gemini.read(columns), better, worse
    earlier, preferred, other = bedrock.split_candidates(columns)
    return messages.with_columns(columns, earlier), read_messages(preferred, warnings), read_messages(other, warnings)


def _answer(columns: Columns, column: str, name: str) -> Answer:
    return text_or_messages(columns, column, f"the {name} answer")
