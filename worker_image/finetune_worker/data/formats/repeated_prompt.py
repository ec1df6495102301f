"""Checks a column `prompt` that is left out because it stands beside a whole conversation, which should repeat it."""

from finetune_worker.data.columns import Columns, is_empty
from finetune_worker.data.embedded import turns_or_text
from finetune_worker.data.formats import media_columns
from finetune_worker.data.formats.conversation import read_answer
from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.slots import SLOT, Slots
from finetune_worker.data.rows import BadRow, Message
from finetune_worker.data.warnings import DataWarnings


def warn_if_lost(columns: Columns, conversation: list[Message], reason: str) -> None:
    """`reason` says which columns hold the conversation."""
    if not is_empty(prompt := turns_or_text(columns.peek("prompt"))) and (loss := _loss(prompt, conversation, columns)):
        columns.warnings.add(f"the column prompt is left out, since {reason}. {loss}")


def _loss(prompt: object, conversation: list[Message], columns: Columns) -> str | None:
    try:
        read = read_answer(prompt, "the prompt", DataWarnings(), slots := Slots())
    except BadRow as problem:
        return f"In that column, {problem}"
    in_columns = {kind for name, kind in media_columns.NAMES.items() if not is_empty(columns.peek(name))}
    for item in slots.references:
        if item.source is not None and item not in columns.slots.references and item.kind not in in_columns:
            return (
                f"Its {NOUNS[item.kind]} is nowhere else, so the row is learnt without it. Put it in the conversation"
            )
    said = "\n".join(message["content"] for message in conversation)
    texts = [read] if isinstance(read, str) else [message["content"] for message in read]
    # Every other piece is a slot's number.
    pieces = (piece.strip() for text in texts for piece in SLOT.split(text)[::2])
    return None if all(piece in said for piece in pieces) else "Some of its text is nowhere else"
