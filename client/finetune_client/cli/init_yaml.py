"""Writes a job as YAML that this command and kubectl both read as it is meant, whatever its texts hold."""

import io
import re
import sys
import textwrap
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.scalarstring import DoubleQuotedScalarString, LiteralScalarString

from finetune_api.terminal import printable

_PLAIN = re.compile(r"[A-Za-z/][-./\w]*", re.ASCII)
# kubectl reads YAML 1.1, in which these words are no text.
_NOT_TEXT = ("y", "n", "yes", "no", "on", "off", "true", "false", "null")
_COMMENT_WIDTH = 118


def job_yaml(job: dict[str, Any], notes: list[str]) -> str:
    yaml, text = YAML(), io.StringIO()
    yaml.indent(mapping=2, sequence=4, offset=2)
    yaml.width = sys.maxsize
    yaml.dump(_styled(job), text)
    lines = [line for note in notes for line in textwrap.wrap(_in_a_comment(note), _COMMENT_WIDTH)]
    # Such characters are only in double quotes, where their escapes mean the same.
    return "".join(f"# {line}\n" for line in lines) + printable(text.getvalue())


def _in_a_comment(note: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in note)


def _styled(value: Any, key: str = "") -> Any:
    if isinstance(value, dict):
        return {name: _styled(item, name) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_styled, value))
    if not isinstance(value, str) or (_PLAIN.fullmatch(value) and value.lower() not in _NOT_TEXT):
        return value
    return LiteralScalarString(value) if key == "source" else DoubleQuotedScalarString(value)
