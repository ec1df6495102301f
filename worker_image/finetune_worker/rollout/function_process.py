"""The process that runs the user's functions. Its arguments are their kind and the descriptor of a JSON connection.

It imports no library that the user's requirements might replace with another version.
"""

import asyncio
import importlib
import inspect
import json
import math
import os
import random
import signal
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from decimal import Decimal
from multiprocessing.connection import Connection
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from finetune_worker.common.processes import name_process
from finetune_worker.compat.source_lines import register_source
from finetune_worker.rollout.supervisor import fork_supervised


class FunctionError(Exception):
    """What is wrong with a function, in words that complete "The reward NAME …"."""


class UserFunction:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function, parameters = function, inspect.signature(function).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self._names = None if takes_all else parameters.keys()

    @classmethod
    def from_source(cls, kind: str, name: str, source: str) -> "UserFunction":
        # Dataclasses and tracebacks expect a real module with real lines.
        module = sys.modules[f"{kind} {name}"] = ModuleType(f"{kind} {name}")
        register_source(module.__name__, source)
        exec(compile(source, module.__name__, "exec"), vars(module))
        if not callable(function := vars(module).get(kind)):
            raise FunctionError(f"defines no function named {kind}")
        return cls(function)

    @classmethod
    def from_entrypoint(cls, entrypoint: str) -> "UserFunction":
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
        return cls(function)

    def call(self, arguments: dict[str, Any], seed: int, runner: asyncio.Runner) -> float:
        # Seeding makes a resumed run draw what an undisturbed one does.
        random.seed(seed)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(seed % 2**32)
        named = {name: value for name, value in arguments.items() if self._names is None or name in self._names}
        value = self._function(**named)
        value = runner.run(value) if inspect.iscoroutine(value) else value
        value = value.item() if getattr(value, "shape", None) == () else value
        if not isinstance(value, Real | Decimal):
            kind = "None" if value is None else f"a value of type {type(value).__name__}"
            raise FunctionError(f"returned {kind} instead of a number")
        if not math.isfinite(value):
            raise FunctionError(f"returned {value} instead of a finite number")
        return float(value)


def serve(kind: str, connection: Connection, code: Path | None) -> None:
    functions: dict[str, UserFunction] = {}
    # All calls share one event loop, since a client that a module has made belongs to the loop that first used it.
    runner = asyncio.Runner()
    while True:
        request = json.loads(connection.recv_bytes())
        name, value = request["name"], 0.0
        try:
            if "source" in request:
                functions[name] = UserFunction.from_source(kind, name, request["source"])
            elif "entrypoint" in request:
                functions[name] = UserFunction.from_entrypoint(request["entrypoint"])
            else:
                value = functions[name].call(json.loads(request["arguments"]), request["seed"], runner)
            reply: dict[str, Any] = {"value": value}
        except FunctionError as problem:
            reply = {"problem": str(problem)}
        except BaseException as error:  # Even sys.exit is the function's fault.
            traceback.print_exc()
            reply = {"problem": _describe(error, f"{kind} {name}", code)}
        connection.send_bytes(json.dumps(reply).encode())


def _describe(error: BaseException, source_name: str, code: Path | None) -> str:
    """Names the error, and the last line of the user's own that it passed through."""
    where = ""
    for frame in traceback.extract_tb(error.__traceback__):
        if frame.filename == source_name:
            where = f" at its line {frame.lineno}"
        elif code and Path(frame.filename).is_relative_to(code):
            where = f" at {Path(frame.filename).relative_to(code)}, line {frame.lineno}"
    said = next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
    hint = "; a package goes into code.requirements" * isinstance(error, ModuleNotFoundError)
    return f"raised {type(error).__name__}{where} ({said}{hint})"


def main(kind: str, descriptor: str, code: str) -> None:
    # The rank finishes its step after such a signal. Ignoring them would pass on to whatever a function starts.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: None)
    connection = Connection(int(descriptor))
    fork_supervised(connection.close)
    name_process(f"{kind}s")
    if code:
        os.chdir(code)
        sys.path.insert(0, code)
    with suppress(EOFError, ConnectionError):
        serve(kind, connection, Path(code) if code else None)
    # An ordinary exit would wait for the threads and the pools that a function has kept.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
