"""How models set their reasoning apart from their answer."""

import re

# What opens a block of reasoning, and what closes it.
BLOCKS = {
    "<think>": "</think>",
    "[THINK]": "[/THINK]",
    "<|channel>thought": "<channel|>",
    "<seed:think>": "</seed:think>",
    "<|START_THINKING|>": "<|END_THINKING|>",
}
# In gpt-oss's format a turn has several messages, and each has a header that says whom it is for.
HEADER_START, HEADER_END, MESSAGE_ENDS = "<|start|>assistant", "<|message|>", ("<|end|>", "<|eom|>")
REASONING_HEADER = re.compile(r"<\|channel\|>analysis|to=self\b")
CALL_HEADER = re.compile(r"to=(?!(?:self|user|commentary)\b)")

_ENDS = (*BLOCKS.values(), f"<|channel|>final{HEADER_END}")


def without_reasoning(text: str) -> str:
    """Returns what follows the reasoning in a text with its special tokens. The prompt may have opened the block."""
    for end in _ENDS:
        text = text.rpartition(end)[2].lstrip() if end in text else text
    return text
