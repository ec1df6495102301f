"""The process behind a `FunctionClient`. Its arguments are the functions' kind, a JSON connection and code.path.

It imports no library that the user's requirements might replace with another version.
"""

import asyncio
import inspect
import json
import os
import sys
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from finetune_worker.common.processes import name_process
from finetune_worker.rollout.generators import Generators, seed_numpy_on_import
from finetune_worker.rollout.supervisor import fork_supervised
from finetune_worker.rollout.user_function import FunctionError, UserFunction, as_number, describe, enter, source_name


def serve(kind: str, connection: Connection, code: Path | None) -> None:
    functions: dict[str, UserFunction] = {}
    # All calls share one event loop, since a client that a module has made belongs to the loop that first used it.
    runner = asyncio.Runner()
    while True:
        request = json.loads(connection.recv_bytes())
        name, value = request["name"], 0.0
        try:
            if "arguments" in request:
                with Generators(request["seed"]):
                    result = functions[name].call(json.loads(request["arguments"]))
                    value = as_number(runner.run(result) if inspect.iscoroutine(result) else result)
            else:
                functions[name] = UserFunction.load(kind, request)
            reply: dict[str, Any] = {"value": value}
        except FunctionError as problem:
            reply = {"problem": str(problem)}
        except BaseException as error:  # Even sys.exit is the function's fault.
            traceback.print_exc()
            reply = {"problem": describe(error, source_name(kind, name), code)}
        connection.send_bytes(json.dumps(reply).encode())


def main(kind: str, descriptor: str, code: str) -> None:
    folder, connection = enter(code), Connection(int(descriptor))
    fork_supervised(connection.close)
    name_process(f"{kind}s")
    seed_numpy_on_import()
    with suppress(EOFError, ConnectionError):
        serve(kind, connection, folder)
    # An ordinary exit would wait for the threads and the pools that a function has kept.
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
