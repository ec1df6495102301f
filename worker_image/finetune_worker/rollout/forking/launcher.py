"""Starts processes that have the user's functions loaded, and keeps a fork server going to make that cheap."""

import asyncio
import logging
import socket
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from finetune_api.how import FailurePolicy
from finetune_api.what import Agent, Reward
from finetune_worker.common.sockets import raise_open_file_limit
from finetune_worker.rollout.forking import server
from finetune_worker.rollout.forking.libraries import package_of
from finetune_worker.rollout.forking.process import Message, Process
from finetune_worker.rollout.forking.usage import Usage, free_memory
from finetune_worker.rollout.functions import AS_LOADED, CallFailed, Kind, TimeLimit, definition_of
from finetune_worker.rollout.supervisor import KILL_ALL
from finetune_worker.rollout.user_code import UserCode

log = logging.getLogger(__name__)

# This many orders fit in the control socket's buffer.
_FORKS_AT_ONCE = 32
_TRIES = 3
_SERVER_MEMORY_SHARE = 0.25
# A process with its supervisor copies about this much of the fork server's memory by writing to it.
_COPIED_BYTES = 10 * 2**20


class Launcher:
    def __init__(
        self,
        kind: Kind,
        functions: Sequence[Reward | Agent],
        policy: FailurePolicy,
        code: UserCode,
        variables: Mapping[str, str] | None = None,
    ) -> None:
        self._kind, self._code, self._variables, self._limit = kind, code, variables, TimeLimit.of_loading(policy)
        self._definitions = [definition_of(function) for function in functions]
        self._own_packages = [package_of(one.entrypoint.partition(":")[0]) for one in functions if one.entrypoint]
        self._control: socket.socket | None = None
        self._servers: list[subprocess.Popen[bytes]] = []
        self._processes: set[Process] = set()
        self._forks, self._preparing = asyncio.Semaphore(_FORKS_AT_ONCE), asyncio.Lock()
        self._background: asyncio.Task[None] | None = None
        # The modules that the processes have imported, by name, and whether the fork server has been told of them all.
        self._libraries: dict[str, Message] = {}
        self._is_prepared = False
        self._unshareable: set[str] = set()
        self._server_memory = 0
        # Each function's parameters, by its name. They are known once a process has been launched.
        self.signatures: dict[str, Message] = {}
        self.has_gpu = False

    async def launch_first(self, wait_seconds: float | None = None) -> Process:
        """The fork server then imports what that process has, in the background if it takes over `wait_seconds`."""
        raise_open_file_limit()
        process = await self.launch()
        self._background = asyncio.create_task(self._prepare())
        await asyncio.wait([self._background], timeout=wait_seconds)
        return process

    async def launch(self) -> Process:
        """Raises the job's error, whose cause is a CallFailed, if a function cannot be loaded."""
        process = await self._fork()
        try:
            for definition in self._definitions:
                request = definition | {"own_packages": self._own_packages}
                try:
                    self.signatures[definition["name"]] = await process.request(request, self._limit)
                except CallFailed as failure:
                    log_traceback(failure)
                    raise failure.as_job_error(self._kind, definition["name"], AS_LOADED) from failure
        except BaseException:
            process.kill()
            raise
        return process

    def memory_of_another(self, like: Usage) -> int:
        """The bytes that a further process would add, if it came to use what this one does."""
        return max(0, like.memory - self._server_memory) + _COPIED_BYTES

    async def close(self) -> None:
        """Ends every process. They also end when the rank does, however it does."""
        if self._background:
            self._background.cancel()
        self._drop_server()
        for supervisor in self._servers:
            supervisor.send_signal(KILL_ALL)
        for process in self._processes:
            process.kill()
        for process in list(self._processes):
            await process.ended.wait()
        for supervisor in self._servers:
            await asyncio.to_thread(supervisor.wait)

    async def _fork(self) -> Process:
        async with self._forks:
            for _ in range(_TRIES):
                await self._prepare()
                control, process = self._control, await self._order(server.FORK)
                try:
                    await asyncio.wait([process.supervisor], timeout=self._limit.seconds)
                finally:
                    if not process.supervisor.done():
                        process.kill()
                if process.is_alive:
                    return process
                if self._control is control:
                    log.warning("The fork server of the %ss has ended, so another is started.", self._kind)
                    self._drop_server()
        raise ChildProcessError(f"no process could be started for the {self._kind}s; the log may say why")

    async def _prepare(self) -> None:
        """Sees to it that a fork server runs, and has imported all the libraries that processes can share."""
        async with self._preparing:
            while not self._is_prepared:
                self._is_prepared = True
                try:
                    await self._import()
                except BaseException:
                    self._is_prepared = False
                    raise

    async def _import(self) -> None:
        if is_new := not self._control:
            self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                self._servers.append(self._code.start(server.__name__, self._kind, theirs, self._variables))
        libraries = [one for name, one in self._libraries.items() if package_of(name) not in self._unshareable]
        connection = await self._order(server.IMPORT)
        try:
            reply = await connection.request({"libraries": libraries, "own_packages": self._own_packages}, self._limit)
        except CallFailed:
            if is_new and not libraries:
                # Forking fails next, which has a limit on its tries.
                return
            # An old server may have been killed at any time. A new one has probably met a library that crashes.
            self._unshareable.update(package_of(one["name"]) for one in libraries if is_new)
            self._drop_server()
            return
        self._server_memory = reply["memory"]
        if package := reply["unshareable"]:
            log.info("Importing %s starts something that processes cannot share, so each imports it.", package)
            self._unshareable.add(package)
            self._drop_server()

    async def _order(self, order: bytes) -> Process:
        """If the server is gone, the connection that this returns ends at once."""
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            if self._control:
                socket.send_fds(self._control, [order], [theirs.fileno()])
        process = Process(ours, self._learn)
        await asyncio.get_running_loop().create_unix_connection(lambda: process, sock=ours)
        self._processes = {one for one in self._processes if not one.ended.is_set()} | {process}
        return process

    def _learn(self, reply: Message) -> None:
        self.has_gpu |= reply.get("has_gpu", False)
        new = {one["name"]: one for one in reply.get("libraries", ()) if one["name"] not in self._libraries}
        # A library may load a model as it is imported, and then the server must not load it too.
        if new and not reply["has_gpu"] and reply["memory"] < _SERVER_MEMORY_SHARE * free_memory():
            self._libraries, self._is_prepared = self._libraries | new, False

    def _drop_server(self) -> None:
        """The server ends when its socket is closed. The processes that it has forked go on."""
        if self._control:
            self._control.close()
        self._control, self._is_prepared = None, False


def log_traceback(failure: CallFailed) -> None:
    if failure.traceback:
        log.error("%s", failure.traceback.rstrip())
