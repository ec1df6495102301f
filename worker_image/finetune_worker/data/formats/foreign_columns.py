"""Names the columns that other trainers give a meaning, where a row has one and nothing here has read it.

A row is refused if training on it without the column would teach the wrong thing. Any other such column is a warning.
"""

from collections.abc import Collection, Iterator
from typing import Any

from finetune_worker.data.columns import Columns, as_number, as_truth, folded, is_empty
from finetune_worker.data.formats.media_cells import no_video
from finetune_worker.data.rows import BadRow

MEDIA = frozenset({"image", "images", "video", "videos", "audio", "audios"})
_THUMBS = ("label", "kto_tag")
_WEIGHTS = ("weight", "sample_weight", "loss_weight", "loss_scale")
_SWITCHES = ("loss", "train")
# NeMo names the role that is not learnt in this column.
_MASK = "mask"
# What is said about these depends on their values.
JUDGED = frozenset({*_THUMBS, *_WEIGHTS, *_SWITCHES, _MASK})

# These are meant for the model, under the name of our column that could take them.
_CONTENT = {
    **dict.fromkeys(("system", "system_prompt", "systeminstruction", "system_instruction"), "system"),
    **dict.fromkeys(("tools", "available_tools"), "tools"),
    **dict.fromkeys(("functions", "toolconfig", "input", "context", "history"), ""),
}
_PAIRS = ("chosen", "rejected", "rejected_response", "rejected_messages", "non_preferred_output", "completions")
_PAIRS_MEDIA = ("rejected_images", "rejected_audios")
_TOKENS = ("input_ids", "labels", "attention_mask", "completion_mask", "assistant_masks", "loss_mask", "loss_masks")
_LEFT_OUT = {
    **dict.fromkeys((*_PAIRS, *_PAIRS_MEDIA), "Only a pair of answers under method: dpo reads it"),
    **dict.fromkeys(_TOKENS, "Tokens and their loss mask are made from the row's text"),
    **dict.fromkeys(
        ("margin", "ref_chosen_logps", "ref_rejected_logps"), "The loss takes nothing from a row's columns"
    ),
    **dict.fromkeys(
        ("enable_thinking", "reasoning_effort", "documents"),
        "To give it to the template, put it in chat_template_kwargs",
    ),
    **dict.fromkeys(
        ("reasoning", "reasoning_content", "thinking", "tool_calls"),
        "To train on it, put it in the assistant's message",
    ),
    **dict.fromkeys(("tool_choice", "parallel_tool_calls", "response_format"), "Chat templates are not given it"),
    "image-ref": "To train on its pictures, set columns: {image: image-ref}",
    "objects": "To train on boxes, write them into the answer's text",
    **dict.fromkeys(("weights", "loss_weights"), "To keep a turn from being learnt, give it weight: 0"),
    "chat_template_kwargs": "This row is trained without a chat template",
    "chat_template": "A job has one chat template, which model.chatTemplate sets",
    "only_last": "This row has no turns to choose from",
    "channel": "The loss is not reported by channel",
    "segments": "To learn only a part of a text, give a prompt and a completion with raw: true",
}
# Only so many warnings are shown, so the columns that matter most come first.
_RANKS = {name: rank for rank, name in enumerate([*sorted(MEDIA), *sorted(JUDGED), *_CONTENT, *_LEFT_OUT])}
NAMES = frozenset(_RANKS)
_ADVICE = "Remove the column or such rows"


def check(columns: Columns, used: Collection[str], offered: Collection[str], goes_to_rewards: bool) -> None:
    """`used` has the file's columns that were read, and `offered` ours that the format reads if they are mapped."""
    for name, kind, value in sorted(_unused(columns, used), key=lambda found: _RANKS[found[1]]):
        if kind in _CONTENT:
            ours = _CONTENT[kind]
            is_offered = ours in offered and not columns.is_mapped(ours)
            advice = f"To use it, set columns: {{{ours}: {name}}}" if is_offered else "This format has no place for it"
            columns.warnings.add(f"the column {name} is left out. {advice}")
        # A number, or true or false, says something about a picture and is none.
        elif kind in MEDIA and as_number(value) is not None:
            columns.warnings.add(f"the model does not get the column {name}, which holds a number and no file")
        elif kind in MEDIA and goes_to_rewards:
            columns.warnings.add(f"the model does not get the column {name}, because this method takes only text")
        elif kind in MEDIA:
            raise _unread_media(name, kind)
        elif not goes_to_rewards and (reason := _LEFT_OUT.get(kind) or _judge(name, kind, value)):
            columns.warnings.add(f"the column {name} is left out. {reason}")


def _unread_media(name: str, kind: str) -> BadRow:
    if kind.startswith("video"):
        return no_video(f"the column {name}")
    advice = f"Set columns: {{{kind}: {name}}}" if "." in name else "Remove format: text, or the column"
    return BadRow(f"the column {name} is not read, so the row would be learnt without it", advice=advice)


def _unused(columns: Columns, used: Collection[str]) -> Iterator[tuple[str, str, Any]]:
    for prefix, cell in columns.enclosing_cells():
        for key, value in cell.items():
            if (kind := folded(key)) in _RANKS and folded(prefix) + kind not in used and not is_empty(value):
                yield prefix + kind, kind, value


def _judge(name: str, kind: str, value: object) -> str | None:
    """Raises if the column says that the row is not to be learnt. Returns advice unless it changes nothing."""
    truth, number = as_truth(value), as_number(value)
    if kind in _THUMBS:
        if truth is False or (kind == "kto_tag" and number == 0):
            advice = f"{_ADVICE}, or learn from both kinds with method: kto"
            raise BadRow(f"the column {name} marks the answer as a bad one, and it would be learnt", advice=advice)
        return None if truth or (kind == "kto_tag" and number == 1) else "The row is learnt whatever its label"
    if kind == _MASK:
        roles = [folded(role) for role in value.split(",")] if isinstance(value, str) else [""]
        is_excluded, is_usual = bool({"assistant", "gpt"} & set(roles)), set(roles) <= {"user", "human", "system"}
    else:
        is_excluded = truth is False or (kind in _WEIGHTS and number is not None and number <= 0)
        is_usual = number == 1
    if is_excluded:
        raise BadRow(f"the column {name} says that the answer is not to be learnt, and it would be", advice=_ADVICE)
    return None if is_usual else "Every row's answer counts alike, and a source's `repeat` weights its rows"
