"""Either end of the WebSocket between a job and a user's script. The client imports this, so it needs no torch."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from finetune_api.episode_leases import Message, decode

# Each call under way takes two file descriptors at either end, and many systems start a process with 256 or 1,024.
_OPEN_FILES = 10_240


class MessageSocket:
    def __init__(self, socket: web.WebSocketResponse | ClientWebSocketResponse) -> None:
        self._socket = socket
        self._outbox: asyncio.Queue[str] = asyncio.Queue()

    def send(self, message: Message) -> None:
        """Messages go out in order. Those that a broken socket cannot take are dropped."""
        self._outbox.put_nowait(message.encode())

    async def receive_all(self, handle: Callable[[Message], None]) -> None:
        """Returns when the other end has closed the socket, or has stopped answering pings."""
        sender = asyncio.create_task(self._send_all())
        try:
            async for frame in self._socket:
                if frame.type is not WSMsgType.TEXT:
                    break
                if message := decode(frame.data):
                    handle(message)
        finally:
            sender.cancel()

    async def _send_all(self) -> None:
        with suppress(ConnectionError):
            while True:
                await self._socket.send_str(await self._outbox.get())


def allow_many_connections() -> None:
    # Windows has no such limit, and a sandbox may forbid changing it.
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILES if hard < 0 else min(hard, _OPEN_FILES), hard))
