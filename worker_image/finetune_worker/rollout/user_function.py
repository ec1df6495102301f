"""Loads one of the user's functions and checks what it returns, inside a process that runs the user's code."""

import importlib
import inspect
import math
import os
import signal
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune_worker.compat.source_lines import register_source


class FunctionError(Exception):
    """What is wrong with a function, in words that complete "The reward NAME …"."""


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, parameters = function, inspect.signature(function).parameters.values()
        self.takes_all = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.names = [one.name for one in parameters if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)]
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    @classmethod
    def load(cls, kind: str, given: Mapping[str, Any]) -> "UserFunction":
        """`given` has the function's name, and its source or its entrypoint."""
        if given.get("source"):
            return cls(_from_source(kind, given["name"], given["source"]))
        return cls(_from_entrypoint(given["entrypoint"]))

    def call(self, arguments: Mapping[str, Any]) -> Any:
        named = {name: value for name, value in arguments.items() if self.takes_all or name in self.names}
        return self.function(**named)


def source_name(kind: str, name: str) -> str:
    """The name of the module that a function's `source` becomes, which is also its file's in a traceback."""
    return f"{kind} {name}".strip()


def _from_source(kind: str, name: str, source: str) -> Callable[..., Any]:
    # Dataclasses and tracebacks expect a real module with real lines.
    module = sys.modules[source_name(kind, name)] = ModuleType(source_name(kind, name))
    register_source(module.__name__, source)
    exec(compile(source, module.__name__, "exec"), vars(module))
    expected = "episode" if kind == "agent" else kind
    if not callable(function := vars(module).get(expected)):
        raise FunctionError(f"defines no function named {expected}")
    return function


def _from_entrypoint(entrypoint: str) -> Callable[..., Any]:
    module_name, _, path = entrypoint.partition(":")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise FunctionError(f"has no module {module_name} in code.path or among the installed packages") from None
    function: Any = module
    for name in path.split("."):
        function = getattr(function, name, None)
    if not callable(function):
        raise FunctionError(f"has no function {path} in {getattr(module, '__file__', None) or module_name}")
    return function


def as_number(value: Any) -> float:
    value = _without_array(value)
    if not isinstance(value, Real | Decimal):
        raise FunctionError(f"returned {_kind_of(value)} instead of a number")
    if not math.isfinite(value):
        raise FunctionError(f"returned {value} instead of a finite number")
    return float(value)


def as_group_values(values: Any, size: int) -> list[float | None]:
    """Reads what a reward of groups has returned. As in TRL, NaN means what None does."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(values, Iterable) or isinstance(values, str | bytes | Mapping | set):
        raise FunctionError(f"returned {_kind_of(values)} instead of a list with one number for each completion")
    if len(values := list(map(_without_array, values))) != size:
        raise FunctionError(f"returned a list of {len(values)} instead of {size}, one number for each completion,")
    return [None if one is None or (isinstance(one, float) and math.isnan(one)) else as_number(one) for one in values]


def _without_array(value: Any) -> Any:
    return value.item() if getattr(value, "shape", None) == () else value


def _kind_of(value: Any) -> str:
    return "None" if value is None else f"a value of type {type(value).__name__}"


def describe(error: BaseException, source: str, code: Path | None) -> str:
    """Names the error, and the last line of the user's own that it passed through."""
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == source:
            where = f" at its line {frame.lineno}"
        elif code and Path(frame.filename).is_relative_to(code):
            where = f" at {Path(frame.filename).relative_to(code)}, line {frame.lineno}"
    said = next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
    hint = "; a package goes into code.requirements" * isinstance(error, ModuleNotFoundError)
    return f"raised {type(error).__name__}{where} ({said}{hint})"


def enter(code: str) -> Path | None:
    """Makes this process one for the user's code, whose folder is `code` unless that is empty."""
    # The rank finishes its step after such a signal. Ignoring them would pass on to whatever a function starts.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    if not code:
        return None
    os.chdir(code)
    sys.path.insert(0, code)
    return Path(code)
