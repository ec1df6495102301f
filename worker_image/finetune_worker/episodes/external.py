"""With `grpo.agent.external`, the agents are users' scripts that connect to the job and lease its episodes."""

import asyncio
import itertools
import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import aiohttp
from aiohttp import web

from finetune_api import episode_leases as leases
from finetune_api.messages import Outcome
from finetune_worker.common.launch import Launch
from finetune_worker.common.sockets import raise_open_file_limit
from finetune_worker.episodes.external_script import Script, StrayCall
from finetune_worker.episodes.message_socket import MessageSocket
from finetune_worker.rollout.calls import AgentSeat
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

# A script that has been quiet for this long is pinged, and is given up after half as long again.
_PING_SECONDS = 5.0
# After a new attempt has begun, a running script needs about this long to find it.
_RECONNECT_SECONDS = 3.0


class ExternalAgents:
    def __init__(self, launch: Launch, store: Store, report_waiting: Callable[[Outcome | None], None]) -> None:
        """Writes the attempt's keys to the run folder, so make this before announcing the port."""
        assert launch.spec.grpo
        self._max_calls = launch.spec.grpo.max_calls
        self._waiting = Outcome(kind="Waiting", reason="WaitingForAgent", message=_how_to_connect(launch))
        self._report_waiting, self._is_reported = report_waiting, False
        self._report_timer: asyncio.TimerHandle | None = None
        self._keys = _publish_keys(store, launch)
        self._scripts: dict[web.WebSocketResponse, Script] = {}
        # Stray calls come first, since each holds up an agent that has already begun.
        self._seats: asyncio.PriorityQueue[tuple[bool, int, Script | StrayCall]] = asyncio.PriorityQueue()
        self._arrivals, self._on_offer = itertools.count(), 0
        raise_open_file_limit()

    def add_routes(self, application: web.Application) -> None:
        application.router.add_get(leases.ROUTE, self._serve)
        application.on_shutdown.append(self._disconnect)

    async def seat(self) -> AgentSeat:
        self._on_offer += 1
        self._update_report()
        try:
            while True:
                *_, seat = await self._seats.get()
                if seat.wants_episodes:
                    return seat
        finally:
            self._on_offer -= 1
            self._update_report()

    async def _serve(self, request: web.Request) -> web.WebSocketResponse:
        given = leases.body_bytes(request.headers.get("Authorization", ""))
        if not secrets.compare_digest(given, f"Bearer {self._keys.script}".encode()):
            raise web.HTTPUnauthorized(text="This needs the attempt's key. Connect with the client's job.episodes().")
        socket = web.WebSocketResponse(heartbeat=_PING_SECONDS, max_msg_size=0, compress=False, timeout=1)
        await socket.prepare(request)
        messages = MessageSocket(socket)
        messages.send(leases.Welcome(key=self._keys.job))
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as http:
            script = self._scripts[socket] = Script(messages, http, self._max_calls, self._add_seat)
            log.info("A script has connected, and runs episodes.")

            def handle(message: leases.Message) -> None:
                script.handle(message)
                self._update_report()

            try:
                await messages.receive_all(handle)
            finally:
                self._scripts.pop(socket).close()
                self._update_report()
                log.info("A script has gone. Any episodes that it had are offered again.")
        return socket

    async def _disconnect(self, _application: web.Application) -> None:
        await asyncio.gather(*(socket.close(drain=False) for socket in self._scripts))

    def _add_seat(self, seat: Script | StrayCall) -> None:
        self._seats.put_nowait((isinstance(seat, Script), next(self._arrivals), seat))

    def _update_report(self) -> None:
        if self._on_offer and not any(script.wants_episodes for script in self._scripts.values()):
            loop = asyncio.get_running_loop()
            self._report_timer = self._report_timer or loop.call_later(_RECONNECT_SECONDS, self._report, True)
        elif self._report_timer:
            self._report_timer.cancel()
            self._report_timer = None
            self._report(False)

    def _report(self, is_waiting: bool) -> None:
        if is_waiting != self._is_reported:
            self._is_reported = is_waiting
            self._report_waiting(self._waiting if is_waiting else None)


def _how_to_connect(launch: Launch) -> str:
    assignment, node = launch.assignment, launch.node_config
    client = f"Client.local({str(node.storage)!r})" if node.single_host else f"Client({assignment.namespace!r})"
    return (
        "Episodes are on offer, and no script is connected to run them (grpo.agent.external). Start one that has: "
        f"async for task in {client}.get({assignment.job_name!r}).episodes(): "
        "await task.finish(await my_agent(task.client, task.model, **task.row))"
    )


def _publish_keys(store: Store, launch: Launch) -> leases.Keys:
    attempt, folder = launch.assignment.attempt, store.uri(leases.KEYS_FOLDER)
    keys = leases.Keys(script=secrets.token_urlsafe(32), job=secrets.token_urlsafe(32))
    # A pod's loopback interface is its own. A machine's is shared with users who may read the rest of the run folder.
    if launch.node_config.single_host and "://" not in folder:
        # The write below reports any trouble with the storage.
        with suppress(OSError):
            Path(folder).mkdir(mode=0o700, parents=True, exist_ok=True)
            Path(folder).chmod(0o700)
    store.write(leases.keys_file(attempt), keys.to_json().encode())
    for name in store.names_in(leases.KEYS_FOLDER):
        if (number := name.removesuffix(".json")).isdecimal() and int(number) < attempt:
            store.remove(leases.keys_file(int(number)))
    return keys
