"""The fields of a spec that name files."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from finetune_api.methods import block_of

Kind = Literal["data", "model", "template", "code", "run"]

_FIELDS: dict[str, Kind] = {
    "model.path": "model",
    "model.adapter.path": "model",
    "model.audioEncoder.path": "model",
    "model.chatTemplateFrom.path": "template",
    "code.path": "code",
    "continueFrom.path": "run",
}


class InputPath(NamedTuple):
    field: str
    kind: Kind
    path: str


def input_paths(spec: dict[str, Any]) -> Iterator[InputPath]:
    """Yields the paths in a valid spec, without the URIs."""
    sources = (
        f"data.{split}.{at}.path" for split in ("train", "eval") for at in range(len(spec["data"].get(split, ())))
    )
    data: dict[str, Kind] = dict.fromkeys(sources, "data")
    method = spec.get("method", "sft")
    scorers: dict[str, Kind] = {f"{method}.{name}.path": "model" for name in block_of(method).scoring_models}
    for field, kind in (data | _FIELDS | scorers).items():
        node: Any = spec
        for key in field.split("."):
            node = node and (node[int(key)] if key.isdecimal() else node.get(key))
        if node and "://" not in node:
            yield InputPath(field, kind, node)
