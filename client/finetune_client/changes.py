"""Sets and removes the fields of a spec by their dotted paths, as `--set` does."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from pydantic_core import PydanticSerializationError, to_jsonable_python

from finetune_api.problems import describe
from finetune_api.spec import Spec
from finetune_client.bounded_yaml import MAX_DEPTH
from finetune_client.errors import JobFileError

MAX_COMBINATIONS = 1000
# In these blocks null is a value like any other. In a pod template it removes a field from the generated pod.
_FREE_FORM = ("workers.podTemplate.", "model.chatTemplateArgs.")


@dataclass(frozen=True)
class Change:
    """One field's new value, or its removal. The path starts below `spec`."""

    path: str
    value: Any = None
    removes: bool = False

    @classmethod
    def to(cls, path: str, value: Any) -> "Change":
        """None removes the field, except in the blocks that can hold a null."""
        return cls(path, plain(value, f"--set {path}"), removes=value is None and not path.startswith(_FREE_FORM))

    def applied_to(self, spec: Any) -> Any:
        keys = self.path.split(".")
        if not all(keys):
            raise JobFileError(f"--set {self.path}: expected PATH=VALUE, such as training.learningRate=1e-4.")
        if len(keys) > MAX_DEPTH:
            raise JobFileError(f"--set {self.path:.80}: the path has more than {MAX_DEPTH} parts.")
        if not self.removes:
            return self._with_value(spec, keys)
        self._require_known(keys)
        return self._without(spec, keys)

    def _with_value(self, node: Any, keys: list[str]) -> Any:
        """Returns `node` with the value set at `keys`. It copies, because a YAML alias may share the node."""
        if not keys:
            return self.value
        key, *rest = keys
        if node is None:
            node = [] if key.isdecimal() else {}
        if isinstance(node, dict):
            return {**node, key: self._with_value(node.get(key), rest)}
        index = self._index_in(node, key, may_append=True)
        return [*node[:index], self._with_value(node[index] if index < len(node) else None, rest), *node[index + 1 :]]

    def _without(self, node: Any, keys: list[str]) -> Any:
        key, *rest = keys
        if node is None or (isinstance(node, dict) and key not in node):
            return node
        if isinstance(node, dict):
            others = {name: value for name, value in node.items() if name != key}
            return {**node, key: self._without(node[key], rest)} if rest else others
        index = self._index_in(node, key, may_append=False)
        return [*node[:index], *([self._without(node[index], rest)] if rest else ()), *node[index + 1 :]]

    def _index_in(self, node: Any, key: str, may_append: bool) -> int:
        if not isinstance(node, list):
            raise JobFileError(f"--set {self.path}: {node!r:.80} has no field {key}.")
        if not key.isdecimal() or float(key) >= len(node) + may_append:
            last = f"{len(node)} (a new item)" if may_append else len(node) - 1
            raise JobFileError(f"--set {self.path}: expected an index from 0 to {last} instead of {key}.")
        return int(float(key))

    def _require_known(self, keys: list[str]) -> None:
        """Removing an absent field does nothing, so a misspelt one would otherwise go unnoticed."""
        only_this: Any = None
        for key in reversed(keys):
            only_this = [only_this] if key.isdecimal() else {key: only_this}
        try:
            Spec.model_validate(only_this)
        except ValidationError as error:
            for problem in describe(error, Spec).splitlines():
                if ": unknown field" in problem:
                    raise JobFileError(f"--set {self.path}: {problem.partition(': ')[2]}") from None


def changes_from(values: Mapping[str, Any] | Sequence[Change] | None) -> list[Change]:
    return [Change.to(*item) for item in values.items()] if isinstance(values, Mapping) else list(values or ())


def combinations(axes: Mapping[str, Sequence[Any]]) -> list[list[Change]]:
    """Returns each way to take one value for every path. The last path's values change fastest."""
    for path, values in axes.items():
        if isinstance(values, str) or not len(values):
            raise JobFileError(f"--sweep {path}: expected a list of values, such as training.learningRate=1e-4,3e-4.")
    if (count := math.prod(map(len, axes.values()))) > MAX_COMBINATIONS:
        raise JobFileError(f"--sweep gives {count:,} combinations, and the limit is {MAX_COMBINATIONS:,}.")
    return [list(map(Change.to, axes, values)) for values in itertools.product(*axes.values())]


def plain(value: Any, source: str) -> Any:
    """Copies a Python value as JSON would hold it, so that paths, tuples and NumPy's numbers will do."""
    try:
        return to_jsonable_python(value, exclude_none=True, fallback=lambda other: other.tolist())
    except (AttributeError, PydanticSerializationError, ValueError):
        raise JobFileError(f"{source}: {value!r:.80} cannot be written as JSON.") from None
