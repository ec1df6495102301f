"""The chat templates that the installed trl package ships, each with a tokenizer that has its control tokens."""

import importlib.util
import re
from pathlib import Path

from tests.support.models import byte_tokenizer

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
# They take a message's content only as a list of parts, images among them.
FOR_IMAGES = ("idefics", "llava", "smolvlm")
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja"))
TEXT_NAMES = [name for name in NAMES if not name.startswith(FOR_IMAGES)]
BOS, EOS = "<bos>", "<eos>"

_BAR = "\N{FULLWIDTH VERTICAL LINE}"
_CONTROL = re.compile(
    rf"<\|\w+\|?>|<\w+\|>|<{_BAR}[^<>{_BAR}\s]+{_BAR}>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{{4,}}\]|</?assistant>|</?user>"
    r"|〈\|\w+\|〉|<SPECIAL_\d+>|</s>"
)


def tokenizer_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    tokenizer = byte_tokenizer(template)
    tokenizer.add_special_tokens({"bos_token": BOS, "eos_token": EOS})
    tokenizer.add_tokens(sorted(set(_CONTROL.findall(template))), special_tokens=True)
    return tokenizer
