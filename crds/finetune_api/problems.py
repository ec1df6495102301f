"""Validation errors in words that name the field."""

import difflib
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails


def describe(error: ValidationError, root: type[BaseModel]) -> str:
    lines = (f"{_path(details)}: {_problem(details, root)}" for details in error.errors())
    return "\n".join(dict.fromkeys(lines))


def _path(details: ErrorDetails) -> str:
    return ".".join(map(str, details["loc"])) or "the job"


def _problem(details: ErrorDetails, root: type[BaseModel]) -> str:
    match details["type"]:
        case "extra_forbidden":
            *parents, name = details["loc"]
            known = _field_names(root, parents)
            close = difflib.get_close_matches(str(name), known, n=1)
            return f"unknown field; did you mean {close[0]}?" if close else f"unknown field; known: {', '.join(known)}"
        case "missing":
            return "required field is missing"
        case "string_pattern_mismatch":
            return f"a Kubernetes name has only a-z, 0-9, and - or . between them, unlike {details['input']!r:.80}"
        case "value_error":
            return details["msg"].removeprefix("Value error, ")
        case "model_type" | "dict_type":
            return f"should be a block of fields, not {details['input']!r:.80}"
        case _:
            return f"{details['msg'].removeprefix('Input ')}, not {details['input']!r:.80}"


def _field_names(model: type[BaseModel], path: list[int | str]) -> list[str]:
    for step in path:
        for field in model.model_fields.values():
            if field.alias == step:
                candidates = (field.annotation, *get_args(field.annotation))
                model = next(kind for kind in candidates if isinstance(kind, type) and issubclass(kind, BaseModel))
                break
    return [field.alias or name for name, field in model.model_fields.items()]
