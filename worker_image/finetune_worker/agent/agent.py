"""Follows the operator's assignment: fetches the model, starts an attempt's ranks, and stops them."""

import asyncio
import logging
import math
import socket
import time
from contextlib import suppress

from pydantic import ValidationError

from finetune_api.messages import MAX_MESSAGE_LENGTH, PROTOCOL_VERSION, Assignment, Outcome, RunReport
from finetune_api.problems import describe
from finetune_api.spec import Spec
from finetune_worker.agent.ranks import NodeRanks
from finetune_worker.agent.settings import AgentSettings
from finetune_worker.agent.status_server import StatusServer
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.common.sockets import listen_on

log = logging.getLogger(__name__)

# The kubelet replaces the file through a link, which rules out watching it.
_POLL_SECONDS = 0.05


class NodeAgent:
    def __init__(self, settings: AgentSettings, status_server: StatusServer) -> None:
        self._settings, self._status_server = settings, status_server
        self._node_config = NodeConfig(
            settings.storage, settings.inputs, settings.cache, settings.single_host, settings.assignment_file
        )
        self._listener = self._listen()
        self._ranks: NodeRanks | None = None
        self._task: asyncio.Task[None] | None = None
        self._told_to_exit = False
        self._succeeded_at = math.inf

    @property
    def _is_done(self) -> bool:
        """A finished pod must not hold its GPUs while the operator is down. Its report stays in the pod's status."""
        return self._told_to_exit or time.monotonic() - self._succeeded_at > self._settings.succeeded_seconds

    async def run(self) -> None:
        """Returns once the agent has no more to do or has been terminated, and its ranks have ended."""
        last_followed = b""
        while self._ranks or not (self._is_done or self._status_server.report.terminating):
            with suppress(FileNotFoundError):
                text = self._settings.assignment_file.read_bytes()
                if text and text != last_followed and self._follow(Assignment.model_validate_json(text)):
                    last_followed = text
            await asyncio.sleep(_POLL_SECONDS)
            if self._task and self._task.done():
                self._task.result()

    def terminate(self) -> None:
        log.info("Asked to terminate.")
        self._status_server.post(terminating=True)
        # On one host, a replacement starts only once this process has gone.
        if self._ranks and self._status_server.report.attempt and not self._settings.single_host:
            self._ranks.hand_over()
        elif self._ranks:
            self._ranks.drain()

    def _follow(self, assignment: Assignment) -> bool:
        """Carries out the order. Returns False if it has to wait until the running ranks have ended."""
        report, order = self._status_server.report, assignment.order
        is_new = assignment.attempt > report.attempt
        self._told_to_exit = order == "exit"
        if is_new:
            self._succeeded_at = math.inf
        if self._ranks:
            if order in ("abort", "exit") or is_new:
                self._ranks.abort()
            elif order == "drain":
                self._ranks.drain()
            return not is_new
        if order in ("drain", "abort") and is_new:
            self._status_server.post(attempt=assignment.attempt, outcome=Outcome(kind="Stopped"), run=RunReport())
        elif order == "run" and is_new:
            self._begin_attempt(assignment)
        elif order == "wait" and not report.prepared:
            self._prepare(assignment)
        return True

    def _prepare(self, assignment: Assignment) -> None:
        async def prepare(ranks: NodeRanks) -> None:
            await ranks.run()
            self._ranks = None
            log.info("Ready for an attempt.")
            self._status_server.post(prepared=True)

        launches = self._launches(assignment)
        if isinstance(launches, Outcome):
            self._status_server.post(prepared=True)
            return
        self._ranks = NodeRanks(launches[:1], None, self._status_server.post_run, entry="prepare")
        self._task = asyncio.create_task(prepare(self._ranks))

    def _begin_attempt(self, assignment: Assignment) -> None:
        async def attempt(ranks: NodeRanks) -> None:
            outcome = await ranks.run()
            log.info("Attempt %d ended: %s. %s", assignment.attempt, outcome.reason or outcome.kind, outcome.message)
            self._ranks = None
            self._succeeded_at = time.monotonic() if outcome.kind == "Succeeded" else math.inf
            self._status_server.post(outcome=outcome)

        launches = self._launches(assignment)
        if isinstance(launches, Outcome):
            self._status_server.post(attempt=assignment.attempt, outcome=launches, run=RunReport())
            return
        log.info("Attempt %d begins, as node %d of %d.", assignment.attempt, assignment.node_rank, assignment.nodes)
        # A socket serves one attempt only, so that a late rank cannot join the wrong one.
        listener, self._listener = self._listener, self._listen()
        self._status_server.post(attempt=assignment.attempt, outcome=None, run=RunReport())
        self._ranks = NodeRanks(launches, listener, self._status_server.post_run, keeps_logs=True)
        self._task = asyncio.create_task(attempt(self._ranks))

    def _launches(self, assignment: Assignment) -> list[Launch] | Outcome:
        if assignment.version > PROTOCOL_VERSION:
            return _too_old(f"the operator speaks version {assignment.version} of the protocol")
        try:
            spec = Spec.model_validate(assignment.spec)
        except ValidationError as error:
            return _too_old(describe(error, Spec))
        return [Launch(assignment, spec, self._node_config, local_rank) for local_rank in range(spec.workers.processes)]

    def _listen(self) -> socket.socket:
        listener = listen_on(self._settings.address)
        self._status_server.post(rendezvous_port=listener.getsockname()[1])
        return listener


def _too_old(problem: str) -> Outcome:
    message = f"The worker image is too old for this job. Set workers.image to a newer one. ({problem})"
    return Outcome(kind="Invalid", reason="WorkerTooOld", message=message[:MAX_MESSAGE_LENGTH])
