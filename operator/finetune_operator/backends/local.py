"""The backend that runs a job's workers and rollout pods as processes on this machine."""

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
from finetune_operator.backends.agents import AgentPoller
from finetune_operator.lifecycle.decision import Action, AssignWorker, CreateWorker, DeleteWorker, Event
from finetune_operator.lifecycle.observed import ObservedState, Worker
from finetune_operator.lifecycle.roles import is_rollout_pod

_LOOPBACK = "127.0.0.1"
_LAST_OUTPUT_SECONDS = 10


@dataclass(frozen=True)
class LocalPaths:
    """The folders of a local run: for run folders, for the job's relative input paths, and for temporary files."""

    storage: Path
    inputs: Path
    scratch: Path


@dataclass
class _AgentProcess:
    """A node agent's process, with the task that relays its output."""

    process: asyncio.subprocess.Process
    port: int
    relay: asyncio.Task[None]
    assignment: Assignment

    def kill(self) -> None:
        # Once the relay has ended the group, its id may be another's.
        if not self.relay.done():
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)


class LocalBackend:
    def __init__(
        self,
        job: FineTuneJob,
        paths: LocalPaths,
        agents: AgentPoller,
        wake: Callable[[], None],
        on_event: Callable[[Event], None],
        on_output: Callable[[str], None],
    ) -> None:
        self.job = job
        self._paths, self._agents = paths, agents
        self._wake, self._on_event, self._on_output = wake, on_event, on_output
        self._processes: dict[str, _AgentProcess] = {}

    async def observe(self, job: FineTuneJob) -> ObservedState:
        running = {name: agent for name, agent in self._processes.items() if agent.process.returncode is None}
        self._agents.set_targets({name: (_LOOPBACK, agent.port) for name, agent in running.items()})
        for name in self._processes.keys() - running.keys():
            with suppress(FileNotFoundError, ValueError):
                self._agents.reports[name] = Report.model_validate_json(self._file(name, "final").read_bytes())
        workers = {name: _worker(name, agent) for name, agent in self._processes.items()}
        return ObservedState(workers, dict(self._agents.reports), silences=dict(self._agents.silences))

    async def record(self, job: FineTuneJob, status: Status) -> FineTuneJob:
        self.job = self.job.model_copy(update={"status": status})
        return job.model_copy(update={"status": status})

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        for action in actions:
            match action:
                case CreateWorker(name, assignment):
                    self._write_assignment(name, assignment)
                    self._processes[name] = await self._start(name, assignment)
                case AssignWorker(name, assignment):
                    self._write_assignment(name, assignment)
                    self._processes[name].assignment = assignment
                case DeleteWorker(name):
                    await _kill_and_wait(self._processes.pop(name))
        if actions:
            self._wake()

    async def emit_events(self, job: FineTuneJob, events: list[Event]) -> None:
        for event in events:
            self._on_event(event)

    async def close(self) -> None:
        self._agents.set_targets({})
        await asyncio.gather(*map(_kill_and_wait, self._processes.values()))

    def _file(self, name: str, kind: str) -> Path:
        return self._paths.scratch / f"{name}.{kind}"

    def _write_assignment(self, name: str, assignment: Assignment) -> None:
        draft = self._file(name, "draft")
        draft.write_text(assignment.to_json(), encoding="utf-8")
        draft.replace(self._file(name, "assignment"))

    async def _start(self, name: str, assignment: Assignment) -> _AgentProcess:
        module = "finetune_worker.replica" if is_rollout_pod(name) else "finetune_worker.agent"
        with socket.create_server((_LOOPBACK, 0)) as listener:
            settings = {
                "ASSIGNMENT_FILE": self._file(name, "assignment"),
                "TERMINATION_FILE": self._file(name, "final"),
                "STORAGE": self._paths.storage,
                "INPUTS": self._paths.inputs,
                "CACHE": self._paths.scratch / "cache",
                "ADDRESS": _LOOPBACK,
                "SOCKET_FD": listener.fileno(),
                "PARENT_PID": os.getpid(),
            }
            process = await asyncio.create_subprocess_exec(
                # -P keeps a file in the user's working directory from shadowing a library.
                *(sys.executable, "-P", "-m", module),
                env=os.environ | {f"FINETUNE_{key}": str(value) for key, value in settings.items()},
                stdin=asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.STDOUT,
                pass_fds=[listener.fileno()],
                # A new session keeps a terminal's Ctrl-C from the workers, which would take it for a preemption.
                start_new_session=True,
            )
            return _AgentProcess(
                process, listener.getsockname()[1], asyncio.create_task(self._relay(process)), assignment
            )

    async def _relay(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout
        while not process.stdout.at_eof():
            # readline raises ValueError for a line that is too long to buffer.
            with suppress(ValueError):
                if line := await process.stdout.readline():
                    self._on_output(line.decode(errors="replace").rstrip())
        await process.wait()
        # The node agent's Unix process group also holds whatever a model's own code has started.
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        self._wake()


async def _kill_and_wait(agent: _AgentProcess) -> None:
    agent.kill()
    # A process that has left the group may still hold the output open.
    with suppress(TimeoutError):
        await asyncio.wait_for(agent.relay, _LAST_OUTPUT_SECONDS)


def _worker(name: str, agent: _AgentProcess) -> Worker:
    code, assignment = agent.process.returncode, agent.assignment
    if code is None:
        assigned, servers = (assignment.order, assignment.attempt), assignment.rollout_servers
        return Worker(name, "running", _LOOPBACK, agent_port=agent.port, assigned=assigned, assigned_servers=servers)
    description = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
    return Worker(name, "exited", exit_code=128 - code if code < 0 else code, exit_description=description)
