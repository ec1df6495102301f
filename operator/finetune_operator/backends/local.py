"""A job's workers as agent processes on this machine."""

import asyncio
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from finetune_api.job import FineTuneJob
from finetune_api.messages import Assignment, Report
from finetune_api.status import Status
from finetune_operator.backends.agents import Agents
from finetune_operator.lifecycle.decision import Action, Assign, Create, Delete, Event
from finetune_operator.lifecycle.seen import Seen, Worker

_LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Folders:
    storage: Path
    inputs: Path
    scratch: Path


@dataclass
class _Node:
    process: asyncio.subprocess.Process
    port: int
    relay: asyncio.Task[None]
    told: tuple[str, int]

    def kill(self) -> None:
        # The ranks are in the agent's process group, and die with it in any case.
        if self.process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


class LocalBackend:
    def __init__(
        self,
        job: FineTuneJob,
        folders: Folders,
        agents: Agents,
        wake: Callable[[], None],
        on_event: Callable[[Event], None],
        on_output: Callable[[str], None],
    ) -> None:
        self.job = job
        self._folders, self._agents = folders, agents
        self._wake, self._on_event, self._on_output = wake, on_event, on_output
        self._nodes: dict[str, _Node] = {}

    async def observe(self, job: FineTuneJob) -> Seen:
        running = {name: node for name, node in self._nodes.items() if node.process.returncode is None}
        self._agents.follow({name: (_LOOPBACK, node.port) for name, node in running.items()})
        for name in self._nodes.keys() - running.keys():
            with suppress(FileNotFoundError, ValueError):
                self._agents.reports[name] = Report.model_validate_json(self._file(name, "final").read_bytes())
        return Seen({name: _worker(name, node) for name, node in self._nodes.items()}, dict(self._agents.reports))

    async def record(self, job: FineTuneJob, status: Status) -> FineTuneJob:
        self.job = self.job.model_copy(update={"status": status})
        return job.model_copy(update={"status": status})

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case Create(name, assignment):
                    self._write_assignment(name, assignment)
                    self._nodes[name] = await self._start(name)
                case Assign(name, assignment):
                    self._write_assignment(name, assignment)
                    self._nodes[name].told = assignment.order, assignment.attempt
                case Delete(name):
                    await _end(self._nodes.pop(name))
        if actions:
            self._wake()

    async def announce(self, job: FineTuneJob, events: list[Event]) -> None:
        for event in events:
            self._on_event(event)

    async def close(self) -> None:
        self._agents.follow({})
        await asyncio.gather(*map(_end, self._nodes.values()))

    def _file(self, name: str, kind: str) -> Path:
        return self._folders.scratch / f"{name}.{kind}"

    def _write_assignment(self, name: str, assignment: Assignment) -> None:
        draft = self._file(name, "draft")
        draft.write_text(assignment.to_json(), encoding="utf-8")
        draft.replace(self._file(name, "assignment"))

    async def _start(self, name: str) -> _Node:
        with socket.create_server((_LOOPBACK, 0)) as listener:
            settings = {
                "ASSIGNMENT_FILE": self._file(name, "assignment"),
                "TERMINATION_FILE": self._file(name, "final"),
                "STORAGE": self._folders.storage,
                "INPUTS": self._folders.inputs,
                "CACHE": self._folders.scratch / "cache",
                "ADDRESS": _LOOPBACK,
                "SOCKET_FD": listener.fileno(),
                "PARENT_PID": os.getpid(),
            }
            process = await asyncio.create_subprocess_exec(
                # -P: a file in the user's working directory must not shadow a library.
                *(sys.executable, "-P", "-m", "finetune_worker.agent"),
                env=os.environ | {f"FINETUNE_{key}": str(value) for key, value in settings.items()},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                # Keeps a terminal's Ctrl-C from reaching the workers, which would take it for a preemption.
                start_new_session=True,
            )
            return _Node(process, listener.getsockname()[1], asyncio.create_task(self._relay(process)), ("wait", 0))

    async def _relay(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        while not process.stdout.at_eof():
            # Raised for a line too long to buffer.
            with suppress(ValueError):
                if line := await process.stdout.readline():
                    self._on_output(line.decode(errors="replace").rstrip())
        await process.wait()
        self._wake()


async def _end(node: _Node) -> None:
    node.kill()
    await node.relay


def _worker(name: str, node: _Node) -> Worker:
    code = node.process.returncode
    if code is None:
        return Worker(name, "running", _LOOPBACK, told=node.told)
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return Worker(name, "exited", exit_code=128 - code if code < 0 else code, exit_description=how)
