"""The OpenAI endpoint that a script's agents call. It is on the script's own machine, so it outlasts any attempt."""

import secrets
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web

from finetune_api import episode_leases as leases
from finetune_client.episodes.lease_table import LeaseTable

# An episode's endpoint answers with this status once the episode is over.
GONE = 410
_BACKLOG, _LARGEST_BODY = 4096, 2**28


class Gateway:
    def __init__(self, table: LeaseTable) -> None:
        self._table = table
        self._listener = socket.create_server(("127.0.0.1", 0), backlog=_BACKLOG)
        self._port = self._listener.getsockname()[1]
        self.api_key = secrets.token_urlsafe(24)

    def base_url(self, episode: str) -> str:
        return f"http://127.0.0.1:{self._port}/{episode}/v1"

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        application = web.Application(client_max_size=_LARGEST_BODY)
        application.router.add_route("*", "/{episode}/v1/{path:.*}", self._relay)
        runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=1)
        await runner.setup()
        try:
            await web.SockSite(runner, self._listener, backlog=_BACKLOG).start()
            yield
        finally:
            await runner.cleanup()

    async def _relay(self, request: web.Request) -> web.Response:
        given = leases.body_bytes(request.headers.get("Authorization", ""))
        if not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            return _error(401, "invalid_api_key", "The API key is wrong: use the task's api_key.")
        if not (held := self._table.held.get(request.match_info["episode"])):
            return _episode_over()
        held.calls += request.method == "POST"
        # The job counts no calls of a lost episode, and an agent may rely on this error to end its loop.
        if held.lost.done() and held.calls > held.lease.max_calls:
            limit = held.lease.max_calls
            return _error(400, "max_calls_exceeded", f"An episode may call the model {limit} times (grpo.maxCalls).")
        body = leases.body_text(await request.read())
        if not (answer := await self._table.call(held, request.method, request.match_info["path"], body)):
            return _episode_over()
        return web.Response(
            status=answer.status, content_type=answer.content_type, charset="utf-8", body=leases.body_bytes(answer.body)
        )


def _episode_over() -> web.Response:
    return _error(
        GONE, "episode_over", "The episode is over: it has been finished or given back, or its job has ended."
    )


def _error(status: int, code: str, message: str) -> web.Response:
    error = {"message": message, "type": "invalid_request_error", "param": None, "code": code}
    return web.json_response({"error": error}, status=status)
