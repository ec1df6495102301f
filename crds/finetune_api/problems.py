"""Words a validation error so that it names the field, and says what was probably meant by an unknown one."""

import difflib
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from finetune_api.base import ENTRYPOINT_PATTERN, FUNCTION_NAME_PATTERN, NAME_PATTERN, REQUIREMENT_PATTERN
from finetune_api.foreign_settings import EVERYDAY_WORDS, Setting, find_setting, spelling_key

_PATTERNS = {
    NAME_PATTERN: "a Kubernetes name has only a-z, 0-9, and - or . between them",
    FUNCTION_NAME_PATTERN: "a name begins with a letter or a digit, and has only those, -, _ and .",
    ENTRYPOINT_PATTERN: "an entrypoint is module:function, such as rewards.shop:judge",
    REQUIREMENT_PATTERN: "a requirement names a package, such as jiwer==4.0, and is not one of pip's options",
}


def describe(error: ValidationError, root: type[BaseModel]) -> str:
    """Returns a line for each problem that validating a `root` has found."""
    lines = (f"{_path(details)}: {_problem(details, root)}" for details in error.errors())
    return "\n".join(dict.fromkeys(lines))


def unknown_top_level_field(name: str) -> str:
    """Words the problem with a key beside `spec`, which is where a pasted configuration's settings end up."""
    setting = None if spelling_key(name) in EVERYDAY_WORDS else find_setting(name)
    return f"unknown field; {_advice(setting)}" if setting else "unknown field"


def _path(details: ErrorDetails) -> str:
    return ".".join(map(str, details["loc"])) or "the job"


def _problem(details: ErrorDetails, root: type[BaseModel]) -> str:
    match details["type"]:
        case "extra_forbidden":
            *parents, name = details["loc"]
            return f"unknown field; {_hint(str(name), _field_names(root, parents))}"
        case "missing":
            return "required field is missing"
        case "string_pattern_mismatch":
            return f"{_PATTERNS[details['ctx']['pattern']]}, unlike {details['input']!r:.80}"
        case "value_error":
            return details["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            return f"should be a block of fields, not {details['input']!r:.80}"
        case _:
            return f"{details['msg'].removeprefix('Input ')}, not {details['input']!r:.80}"


def _hint(name: str, known: list[str]) -> str:
    """Says what to write in place of `name`, in a block whose fields are `known`."""
    close = difflib.get_close_matches(name, known, n=1)
    guess = f"did you mean {close[0]}?" if close else f"known: {', '.join(known)}"
    setting, key = find_setting(name), spelling_key(name)
    if not setting:
        return guess
    if respelled := [field for field in known if spelling_key(field) == key]:
        note = "" if key in EVERYDAY_WORDS else setting.note
        return _plain(f"did you mean {respelled[0]}? {note}")
    if key in EVERYDAY_WORDS:
        return f"{guess}{'' if close else '.'} If you mean another trainer's {key}, {_advice(setting)}"
    # The guess is left out, because it would send `packing` to `tracking`, and `saveSteps` to `maxSteps`.
    return _advice(setting)


def _advice(setting: Setting) -> str:
    if setting.ours:
        return _plain(f"set {' or '.join(setting.ours)} instead. {setting.note}")
    return _plain(f"{'leave it out' if setting.needless else 'it has no equivalent here'}. {setting.note}")


def _plain(markdown: str) -> str:
    return markdown.replace("`", "").strip()


def _field_names(model: type[BaseModel], path: list[int | str]) -> list[str]:
    """Returns the keys of the block that `path` leads to from `model`."""
    for step in path:
        for field in model.model_fields.values():
            if field.alias == step:
                candidates = (field.annotation, *get_args(field.annotation))
                model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
                break
    return [field.alias or name for name, field in model.model_fields.items()]
