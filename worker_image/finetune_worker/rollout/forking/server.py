"""The fork server. Its arguments are the functions' kind, the descriptor of its control socket, and code.path.

Each message on that socket is an order of one byte with a connection, on which lines of JSON follow.
"""

import gc
import json
import os
import socket
import sys
import traceback
from contextlib import suppress
from pathlib import Path

from finetune_worker.common.processes import name_process
from finetune_worker.compat.shared_certificates import share_certificates
from finetune_worker.rollout.forking.calling import Caller
from finetune_worker.rollout.forking.libraries import OwnCode, import_libraries
from finetune_worker.rollout.forking.usage import anonymous_memory
from finetune_worker.rollout.supervisor import fork_supervised, fork_tethered
from finetune_worker.rollout.user_function import enter

FORK, IMPORT = b"f", b"i"


def serve(kind: str, control: socket.socket, code: Path | None) -> None:
    while True:
        order, descriptors, *_ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            return
        with socket.socket(fileno=descriptors[0]) as connection:
            connection.set_inheritable(False)
            if order == FORK:
                _fork(kind, control, connection, code)
            elif not _import(kind, connection, code):
                return
        with suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _fork(kind: str, control: socket.socket, connection: socket.socket, code: Path | None) -> None:
    if os.fork():
        return
    try:
        control.close()
        fork_tethered(connection)
        name_process(f"{kind}s")
        with suppress(EOFError, ConnectionError):
            Caller(kind, connection, code).serve()
    except BaseException:
        traceback.print_exc()
    finally:
        # An ordinary exit would wait for the threads and the pools that a function has kept.
        os._exit(1)


def _import(kind: str, connection: socket.socket, code: Path | None) -> bool:
    """Returns whether this process is still fit to be forked."""
    with connection.makefile("rb") as lines:
        request = json.loads(lines.readline())
    unshareable = import_libraries(request["libraries"], OwnCode(code, frozenset(request["own_packages"])))
    if not unshareable:
        _warm_up(kind)
    # The collector would otherwise write to every object, and so copy the pages that the processes share.
    gc.freeze()
    reply = {"id": request["id"], "unshareable": unshareable, "memory": anonymous_memory(os.getpid())}
    connection.sendall(f"{json.dumps(reply)}\n".encode())
    return not unshareable


def _warm_up(kind: str) -> None:
    # The user's requirements may have broken a library, which matters only to a function that uses it.
    with suppress(Exception):
        share_certificates()
        if kind == "agent" or "openai" in sys.modules:
            from finetune_worker.rollout.forking import openai_client

            openai_client.warm_up()
            if "agents" in sys.modules:
                openai_client.warm_up_for_agents_sdk()


def main(kind: str, descriptor: str, code: str) -> None:
    folder, control = enter(code), socket.socket(fileno=int(descriptor))
    control.set_inheritable(False)
    fork_supervised(control.close, outlives_child=True)
    name_process("fork-server")
    with suppress(ConnectionError):
        serve(kind, control, folder)
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
