"""An asyncio loop in a thread beside a rank's main thread, which goes on while that trains."""

import asyncio
import socket
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from typing import Any, TypeVar

from aiohttp import web

from finetune_worker.common import heartbeat
from finetune_worker.common.sockets import listen_on, raise_open_file_limit

T = TypeVar("T")

_BEAT_SECONDS = 0.1


class EventLoop:
    def __init__(self, name: str) -> None:
        raise_open_file_limit()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name=name, daemon=True).start()

    def start(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def run(self, work: Coroutine[Any, Any, T], pause: Callable[[], None] = lambda: None) -> T:
        """Waits for the work, which has to time itself out. A loop that is stuck sends no heartbeats."""
        future = self.start(work)
        while not wait([future], _BEAT_SECONDS).done:
            self.start(asyncio.sleep(0)).result()
            heartbeat.beat()
            pause()
        return future.result()


async def listen(application: web.Application, address: str) -> int:
    """Serves the application on a free port for as long as the process lives, and returns the port."""
    listener = listen_on(address)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
    return listener.getsockname()[1]
