"""The rank's end of the connection to one forked process."""

import asyncio
import itertools
import json
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from finetune_worker.rollout.functions import POLL_SECONDS, CallFailed, ProcessLost, TimeLimit

Message = dict[str, Any]


@dataclass
class _Request:
    reply: asyncio.Future[Message]
    sent_at: float
    on_awaiting: Callable[[], None] | None
    timer: asyncio.TimerHandle | None = None


class Process(asyncio.Protocol):
    def __init__(self, connection: socket.socket, on_reply: Callable[[Message], None]) -> None:
        self._socket, self._on_reply, self._loop = connection, on_reply, asyncio.get_running_loop()
        self._numbers, self._requests = itertools.count(), dict[int, _Request]()
        self._received, self._crash = bytearray(), list[str]()
        self._loss: ProcessLost | None = None
        # The id of the process's supervisor, or None if the fork server has ended before it could fork.
        self.supervisor: asyncio.Future[int | None] = self._loop.create_future()
        # This is set once the process and all that it has started are gone.
        self.ended = asyncio.Event()
        # An episode has left something behind in the process.
        self.has_leaked = False

    @property
    def supervisor_id(self) -> int:
        pid = self.supervisor.result()
        assert pid
        return pid

    @property
    def is_alive(self) -> bool:
        return self._loss is None

    @property
    def busy_seconds(self) -> float:
        """The age of the oldest request that has no reply yet."""
        return next((time.monotonic() - request.sent_at for request in self._requests.values()), 0.0)

    @property
    def has_unread_reply(self) -> bool:
        try:
            return bool(self._socket.recv(1, socket.MSG_PEEK))
        except OSError:
            return False

    async def request(
        self, message: Message, limit: TimeLimit | None, on_awaiting: Callable[[], None] | None = None
    ) -> Message:
        """Returns the reply, or raises CallFailed. `on_awaiting` is called if an async call lets another overlap it."""
        if self._loss:
            raise self._loss
        number = next(self._numbers)
        self._transport.write(f"{json.dumps({'id': number, **message})}\n".encode())
        request = self._requests[number] = _Request(self._loop.create_future(), time.monotonic(), on_awaiting)
        if limit:
            self._count_time(request, limit, 0.0)
        try:
            reply = await request.reply
        finally:
            if request.timer:
                request.timer.cancel()
        if "problem" in reply:
            raise CallFailed(reply["problem"], reply.get("traceback", ""))
        return reply

    def kill(self, loss: ProcessLost | None = None) -> None:
        """Has the supervisor kill the process, with all that it has started. Its requests raise `loss`."""
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)
        self._loss = self._loss or loss or ProcessLost.by_exit(-signal.SIGKILL)
        for request in self._requests.values():
            if not request.reply.done():
                request.reply.set_exception(self._loss)
        self._requests.clear()

    def _count_time(self, request: _Request, limit: TimeLimit, waited: float) -> None:
        # Counting the polls leaves out any time for which the whole machine stood still.
        if waited <= limit.seconds:
            request.timer = self._loop.call_later(POLL_SECONDS, self._count_time, request, limit, waited + POLL_SECONDS)
        elif not request.reply.done():
            self.kill(ProcessLost.by_hang(limit))

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport

    def data_received(self, data: bytes) -> None:
        self._received += data
        if b"\n" in data:
            *lines, self._received = self._received.split(b"\n")
            for line in filter(None, lines):
                if (message := _parsed(line)) is None:
                    self._crash.append(line.decode(errors="replace"))
                else:
                    self._handle(message)

    def connection_lost(self, error: Exception | None) -> None:
        self.kill()
        if not self.supervisor.done():
            self.supervisor.set_result(None)
        self.ended.set()

    def _handle(self, message: Message) -> None:
        if request := self._requests.pop(message.get("id", -1), None):
            self.has_leaked |= message.get("has_leaked", False)
            self._on_reply(message)
            if not request.reply.done():
                request.reply.set_result(message)
        elif (request := self._requests.get(message.get("awaiting", -1))) and request.on_awaiting:
            request.on_awaiting()
        elif "supervisor" in message and not self.supervisor.done():
            self.supervisor.set_result(message["supervisor"])
        elif "exit_code" in message:
            self.kill(ProcessLost.by_exit(message["exit_code"], "\n".join(self._crash)))
            self._transport.abort()


def _parsed(line: bytearray) -> Message | None:
    with suppress(ValueError):
        return json.loads(line) if line.startswith(b"{") else None
    return None
