"""What a forked process does: it loads the user's functions, and calls them as the rank asks.

Requests and replies are lines of JSON that an `id` pairs.
"""

import asyncio
import faulthandler
import inspect
import io
import json
import os
import resource
import socket
import sys
import time
import traceback
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from finetune_worker.rollout.forking.leaks import EpisodeThreads, Holdings
from finetune_worker.rollout.forking.libraries import ImportLog, OwnCode, has_initialised_cuda
from finetune_worker.rollout.forking.usage import anonymous_memory
from finetune_worker.rollout.generators import Generators, SeededLoop, seed_numpy_on_import
from finetune_worker.rollout.supervisor import adopt_orphans
from finetune_worker.rollout.user_function import (
    FunctionError,
    UserFunction,
    as_group_values,
    as_number,
    describe,
    source_name,
)

Message = dict[str, Any]

_TURNS_TO_CLEAN_UP = 8
_SLOW_SECONDS = 0.02


class _Clocks(NamedTuple):
    wall: float
    cpu: float
    sleeps: int

    @classmethod
    def now(cls) -> "_Clocks":
        return cls(time.monotonic(), time.thread_time(), resource.getrusage(resource.RUSAGE_THREAD).ru_nvcsw)

    def shows_slow_work(self) -> bool:
        """Waiting for a core does not count, since a busy machine says nothing about the function."""
        now = self.now()
        return (now.wall - self.wall if now.sleeps > self.sleeps else now.cpu - self.cpu) > _SLOW_SECONDS


class Caller:
    def __init__(self, kind: str, connection: socket.socket, code: Path | None) -> None:
        self._kind, self._connection, self._own = kind, connection, OwnCode(code, frozenset())
        self._functions: dict[str, UserFunction] = {}
        self._received, self._requests = bytearray(), deque[Message]()
        # All calls share one event loop, since a client that a module has made belongs to the loop that first used it.
        self._loop, self._overlapping = SeededLoop(), set[asyncio.Task[None]]()
        self._holdings: Holdings | None = None
        seed_numpy_on_import()
        self._imports = ImportLog()

    def serve(self) -> None:
        # The rank takes what is not JSON for the traceback of a crash.
        faulthandler.enable(self._connection, all_threads=False)
        os.register_at_fork(after_in_child=self._disconnect)
        if self._kind == "agent":
            # An episode's daemons then count among what it has left behind.
            adopt_orphans()
            # Where the kernel picks one process to kill for memory, it should not be a rank.
            with suppress(OSError):
                Path("/proc/self/oom_score_adj").write_text("1000")
        if isinstance(sys.stdout, io.TextIOWrapper):
            # Many processes print to one log, where only whole lines stay readable.
            sys.stdout.reconfigure(line_buffering=True, write_through=False)
        self._send({"supervisor": os.getppid()})
        while True:
            while not self._requests:
                self._receive()
            if self._requests[0].get("overlaps"):
                self._call_overlapping()
            elif "arguments" in (request := self._requests.popleft()):
                self._call(request)
            else:
                self._load(request)

    def _load(self, request: Message) -> None:
        self._own = OwnCode(self._own.folder, frozenset(request["own_packages"]))
        with self._replying(request) as reply:
            function = self._functions[request["name"]] = UserFunction.load(self._kind, request)
            if "openai" in getattr(getattr(function.function, "__code__", None), "co_names", ()):
                # An import inside the function would cost each process of the first step a second.
                with suppress(ImportError):
                    import openai  # noqa: F401
            reply |= {"names": function.names, "takes_all": function.takes_all, "is_async": function.is_async}

    def _call(self, request: Message) -> None:
        with self._replying(request) as reply, self._episode(request, reply), Generators(request["seed"]):
            value = self._functions[request["name"]].call(_arguments(request))
            if inspect.iscoroutine(value):
                asyncio.set_event_loop(self._loop)
                value = self._loop.run_until_complete(value)
            reply["value"] = _checked(value, request)

    def _call_overlapping(self) -> None:
        """Runs async calls together, and takes on further ones, until none is left."""
        asyncio.set_event_loop(self._loop)
        self._loop.add_reader(self._connection, self._receive_overlapping)
        self._start_overlapping()
        while self._overlapping:
            self._loop.run_forever()
        self._loop.remove_reader(self._connection)

    def _receive_overlapping(self) -> None:
        with suppress(EOFError, ConnectionError):
            self._receive()
        self._start_overlapping()

    def _start_overlapping(self) -> None:
        while self._requests and self._requests[0].get("overlaps"):
            task = self._loop.create_task(self._await(request := self._requests.popleft()))
            self._overlapping.add(task)
            task.add_done_callback(self._end_overlapping)
            # This runs once the call has reached its first await, when the process can take another.
            self._loop.call_soon(self._say_if_awaiting, task, request["id"])

    def _say_if_awaiting(self, task: asyncio.Task[None], number: int) -> None:
        if not task.done():
            self._send({"awaiting": number})

    def _end_overlapping(self, task: asyncio.Task[None]) -> None:
        self._overlapping.remove(task)
        if not self._overlapping:
            self._loop.stop()

    async def _await(self, request: Message) -> None:
        with self._replying(request) as reply, Generators(request["seed"]):
            began = _Clocks.now()
            reply["value"] = _checked(await self._functions[request["name"]].call(_arguments(request)), request)
            reply["was_slow"] = began.shows_slow_work()

    @contextmanager
    def _episode(self, request: Message, reply: Message) -> Iterator[None]:
        """Gives an agent its client, and tells the rank afterwards whether the process is as it was."""
        if self._kind != "agent":
            yield
            return
        # Until that has been checked, the process counts as spoilt.
        reply["has_leaked"], client = True, None
        self._holdings = self._holdings or Holdings.now(self._loop)
        self._loop.set_default_executor(threads := EpisodeThreads())
        if endpoint := request.get("client"):
            from finetune_worker.rollout.forking.openai_client import client_for

            client = request["arguments"]["client"] = client_for(**endpoint)
        yield
        with suppress(Exception):
            self._loop.run_until_complete(_tidy(client, threads))
            reply["has_leaked"] = Holdings.now(self._loop).exceed(self._holdings)

    @contextmanager
    def _replying(self, request: Message) -> Iterator[Message]:
        reply = {"id": request["id"]}
        try:
            yield reply
        except FunctionError as problem:
            reply["problem"] = str(problem)
        except BaseException as error:  # Even sys.exit is the function's fault.
            reply["problem"] = describe(error, source_name(self._kind, request["name"]), self._own.folder)
            reply["traceback"] = traceback.format_exc()
        with suppress(Exception):
            sys.stdout.flush()
        if libraries := self._imports.take(self._own, by_call="arguments" in request):
            reply |= {"libraries": libraries, "memory": anonymous_memory(os.getpid())}
        self._send(reply | {"has_gpu": has_initialised_cuda()})

    def _receive(self) -> None:
        if not (data := self._connection.recv(2**16)):
            raise EOFError
        self._received += data
        if b"\n" in data:
            *lines, self._received = self._received.split(b"\n")
            self._requests.extend(map(json.loads, lines))

    def _send(self, message: Message) -> None:
        self._connection.sendall(f"{json.dumps(message)}\n".encode())

    def _disconnect(self) -> None:
        """A process that the user's code forks must never speak for this one."""
        faulthandler.disable()
        self._connection.close()


async def _tidy(client: Any, threads: EpisodeThreads) -> None:
    if client:
        await client.close()
    # Tasks that are only cleaning up, such as closing a generator, need a few turns of the loop to end.
    for _ in range(_TURNS_TO_CLEAN_UP):
        await asyncio.sleep(0)
    threads.end()


def _arguments(request: Message) -> Message:
    if not (group := request.get("group")):
        return request["arguments"]

    def log(name: str, value: object) -> None:
        if group["logs"]:
            print(f"The reward {request['name']} logs for {group['where']}: {name!r} = {repr(value)[:2000]}")

    of_trl = {
        "trainer_state": SimpleNamespace(**group["trainer_state"]),
        "log_extra": lambda column, values: log(column, values),
        "log_metric": log,
    }
    return of_trl | request["arguments"]


def _checked(value: Any, request: Message) -> object:
    if group := request.get("group"):
        return as_group_values(value, group["size"])
    return None if value is None else as_number(value)
