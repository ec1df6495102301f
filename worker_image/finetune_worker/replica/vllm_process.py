"""Has the launcher start vLLM, in the pod's other container or on this machine, and explains why vLLM has ended."""

import asyncio
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from finetune_api.rollout_pods import LAUNCHER_FILE
from finetune_worker.common.errors import JobError
from finetune_worker.replica import vllm_launcher
from finetune_worker.replica.engine import SamplerBroken
from finetune_worker.rollout.vllm_limits import InvalidRollouts

# A Unix socket's path takes 107 bytes.
_LONGEST_FOLDER = 70
_ERROR = re.compile(r"\b(?:[\w.]+(?:Error|Exception)|error): .*|Value error, .*")
# These errors at the start come from the model or the flags, so another pod would meet them too.
_REFUSAL = re.compile(r"(?:[\w.]*(?:ValueError|ValidationError|NotImplementedError)|error): |Value error, ")


class Launcher:
    """`folder` is shared with vLLM's container. Without one, the launcher is started on this machine."""

    def __init__(self, folder: Path | None, cache: Path) -> None:
        if not folder:
            cache.mkdir(parents=True, exist_ok=True)
        short_cache = cache if len(os.fsencode(cache.absolute())) <= _LONGEST_FOLDER else None
        self.folder = folder or Path(tempfile.mkdtemp(prefix="vllm-", dir=short_cache)).absolute()
        self._listener = socket.create_server(str(self.folder / vllm_launcher.SOCKET_FILE), family=socket.AF_UNIX)
        self._listener.setblocking(False)
        draft = self.folder / f".{LAUNCHER_FILE}"
        draft.write_bytes(Path(vllm_launcher.__file__).read_bytes())
        script = draft.replace(self.folder / LAUNCHER_FILE)
        if not folder:
            # In a session of its own it outlives a kill of this process's group, and can end vLLM.
            command = [sys.executable, "-I", str(script), "--remove-folder"]
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)

    async def start(
        self, arguments: list[str], variables: Mapping[str, str], defaults: Mapping[str, str]
    ) -> "VllmProcess":
        """Waits until the launcher is there and has ended any earlier vLLM. The user's variables replace `defaults`."""
        link, _ = await asyncio.get_running_loop().sock_accept(self._listener)
        reader, writer = await asyncio.open_unix_connection(sock=link)
        (self.folder / VllmProcess.SOCKET_FILE).unlink(missing_ok=True)
        order = {"arguments": arguments, "variables": dict(variables), "defaults": dict(defaults)}
        writer.write(json.dumps(order).encode() + b"\n")
        return VllmProcess(reader, writer)


class VllmProcess:
    SOCKET_FILE = "vllm.sock"

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._ending = asyncio.create_task(self._wait(reader))

    def require_running(self, is_starting: bool = False) -> None:
        if self._ending.done():
            raise explain_exit(*self._ending.result(), is_starting)

    def stop(self) -> None:
        self._writer.close()

    async def _wait(self, reader: asyncio.StreamReader) -> tuple[int | None, list[str]]:
        with suppress(OSError, ValueError):
            ending = json.loads(await reader.read())
            return ending["code"], ending["output"]
        return None, []


def explain_exit(code: int | None, output: list[str], is_starting: bool) -> JobError:
    if code is None:
        return SamplerBroken("vLLM's container has ended.")
    if code == vllm_launcher.CANNOT_START:
        return InvalidRollouts(
            f"vLLM cannot be started ({' '.join(output[-1:])}). Set rollouts.image to an image that has it. On a "
            f"single machine, install it or name its program in {vllm_launcher.COMMAND_VARIABLE}."
        )
    errors = [match[0] for match in map(_ERROR.search, output) if match]
    # pydantic puts the cause on the line after its error. Another pod may not yet have left a GPU that is not free.
    refusals = [error for error in errors if _REFUSAL.match(error) and "Free memory" not in error]
    if is_starting and code > 0 and refusals:
        return InvalidRollouts(
            f"vLLM refuses the model or its settings. {refusals[-1].rstrip('.')}. The rollout pod's log has more. "
            "rollouts.engine: builtin takes every model that trains."
        )
    how = f"was killed by signal {-code}" if code < 0 else f"exited with code {code}"
    # The first error is the engine's own, and the later ones say that it has died.
    last_lines = [line for line in reversed(output) if line and code > 0]
    return SamplerBroken(f"vLLM {how}. {next(iter(errors or last_lines), '')}".strip())
