"""Either end of the WebSocket between a job and a user's script. The client imports this, so it needs no torch."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from aiohttp import ClientWebSocketResponse, WSMsgType, web

from finetune_api.episode_leases import Message, decode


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
