"""Starts vLLM when a rollout pod's process asks for it, and ends it when that process hangs up or dies.

This file is copied into a folder that it shares with that process, and runs in vLLM's image. So it may import nothing
but the standard library. Each connection to the socket brings one line, which says how to start vLLM. If vLLM ends by
itself, the answer has its exit code and its last output.
"""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

SOCKET_FILE = "launcher.sock"
# These variables replace the start of vLLM's command line, and add to its end.
COMMAND_VARIABLE, ARGUMENTS_VARIABLE = "FINETUNE_VLLM_COMMAND", "FINETUNE_VLLM_ARGS"
CANNOT_START = 127
_KEPT_LINES, _KEPT_CHARACTERS = 400, 1000


def _command(arguments: list[str]) -> list[str]:
    program = shlex.split(os.environ.get(COMMAND_VARIABLE) or "vllm")
    return [*program, *arguments, *shlex.split(os.environ.get(ARGUMENTS_VARIABLE, ""))]


def _relay(output: Iterable[bytes], last_lines: deque[str]) -> None:
    for line in output:
        last_lines.append(line.decode(errors="replace").rstrip()[:_KEPT_CHARACTERS])
        with suppress(OSError):
            os.write(sys.stdout.fileno(), line)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def _kill_on_hang_up(link: socket.socket, process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError):
        link.recv(1)
    if process.returncode is None:
        _kill(process)


def _run(order: dict[str, Any], link: socket.socket) -> tuple[int, list[str]]:
    try:
        process = subprocess.Popen(
            _command(order["arguments"]),
            env={**order["defaults"], **os.environ, **order["variables"]},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    except (OSError, ValueError) as error:
        return CANNOT_START, [str(error)]
    last_lines: deque[str] = deque(maxlen=_KEPT_LINES)
    relay = threading.Thread(target=_relay, args=(process.stdout, last_lines), daemon=True)
    try:
        relay.start()
        threading.Thread(target=_kill_on_hang_up, args=(link, process), daemon=True).start()
        code = process.wait()
    finally:
        # vLLM's engine and workers are processes of their own, and would keep the GPUs.
        _kill(process)
    relay.join(5)
    return code, list(last_lines.copy())


def _serve(folder: Path) -> None:
    while True:
        with socket.socket(socket.AF_UNIX) as link:
            try:
                link.connect(str(folder / SOCKET_FILE))
            except OSError:
                return
            with suppress(OSError), link.makefile("rb") as lines:
                if line := lines.readline():
                    code, output = _run(json.loads(line), link)
                    link.sendall(json.dumps({"code": code, "output": output}).encode())
                    link.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        _serve(Path(__file__).parent)
    finally:
        # On a single machine no pod's end removes the folder, and the other process may have been killed.
        if "--remove-folder" in sys.argv:
            shutil.rmtree(Path(__file__).parent, ignore_errors=True)
