"""HTTP calls to a sampler's server, which may take any time as long as the server goes on answering /health."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import aiohttp

from finetune_worker.inference.interruption import Interrupter, SamplerLost, SamplerUnreachable

T = TypeVar("T")

UNIX_PREFIX = "unix:"
SILENCE_SECONDS = 30.0
# Silence is counted in probes and not by the clock, since it may be this process that has stood still.
_PROBES = 3
_PROBE_PAUSE_SECONDS = 1.0
# vLLM closes an idle connection after 5 seconds, and a request that is sent just then would be lost.
_KEEP_ALIVE_SECONDS = 2
_LONGEST_MESSAGE = 1000


@dataclass
class _Session:
    """One event loop's connections to the server."""

    http: aiohttp.ClientSession
    interrupter: Interrupter = field(default_factory=Interrupter)
    calls: int = 0
    watcher: asyncio.Task[None] | None = None


class Reply:
    def __init__(self, response: aiohttp.ClientResponse, interrupter: Interrupter, address: str) -> None:
        self.status = response.status
        self._response, self._interrupter, self._address = response, interrupter, address

    async def read(self) -> bytes:
        return await _received(self._response.read(), self._interrupter, self._address)

    async def lines(self) -> AsyncIterator[bytes]:
        # aiohttp's own reading of lines refuses one as long as a long prompt's ids.
        rest = b""
        while data := await _received(self._response.content.readany(), self._interrupter, self._address):
            *whole, rest = (rest + data).split(b"\n")
            for line in whole:
                yield line

    async def problem(self) -> str:
        """Returns the message of an error in OpenAI's shape, or else the body."""
        text = (await self.read()).decode(errors="replace")
        with suppress(ValueError, TypeError, KeyError):
            text = str(json.loads(text)["error"]["message"])
        return text[:_LONGEST_MESSAGE] or f"HTTP {self.status}"


class Connection:
    """`address` is host:port, or unix: and a socket's path. Any event loop may use this, and it needs no closing."""

    def __init__(self, address: str, api_key: str | None, silence_seconds: float = SILENCE_SECONDS) -> None:
        self.address, self._silence_seconds = address, silence_seconds
        self._url = "http://localhost" if address.startswith(UNIX_PREFIX) else f"http://{address}"
        self._headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        self._sessions: dict[asyncio.AbstractEventLoop, _Session] = {}

    @asynccontextmanager
    async def call(self, path: str, body: Any = None) -> AsyncIterator[Reply]:
        """Posts the body, or else gets the path. This and the reply raise SamplerLost if the server dies or freezes."""
        session = self._session()
        session.calls += 1
        try:
            sending = session.http.request(
                "GET" if body is None else "POST", self._url + path, json=body, allow_redirects=False
            )
            # Leaving a response that has not been read to its end closes the connection, which cancels the request.
            async with await _received(sending, session.interrupter, self.address) as response:
                yield Reply(response, session.interrupter, self.address)
        finally:
            session.calls -= 1

    def _session(self) -> _Session:
        loop = asyncio.get_running_loop()
        if not (session := self._sessions.get(loop)):
            connector = (
                aiohttp.UnixConnector(
                    self.address.removeprefix(UNIX_PREFIX), limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS
                )
                if self.address.startswith(UNIX_PREFIX)
                else aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS)
            )
            http = aiohttp.ClientSession(
                connector=connector, headers=self._headers, timeout=aiohttp.ClientTimeout(), trust_env=False
            )
            session = self._sessions[loop] = _Session(http)
            session.watcher = loop.create_task(self._watch(session))
        return session

    async def _watch(self, session: _Session) -> None:
        """Probes the server while calls are under way, and closes the session once there are none."""
        loop, misses = asyncio.get_running_loop(), 0
        try:
            while misses < _PROBES:
                await asyncio.sleep(min(_PROBE_PAUSE_SECONDS, self._silence_seconds / _PROBES))
                if not session.calls:
                    return
                misses = 0 if await self._answers(session.http) else misses + 1
            session.interrupter.interrupt(SamplerLost(f"The sampler at {self.address} has stopped answering."))
        finally:
            del self._sessions[loop]
            await session.http.close()

    async def _answers(self, http: aiohttp.ClientSession) -> bool:
        timeout = aiohttp.ClientTimeout(total=self._silence_seconds / _PROBES)
        with suppress(aiohttp.ClientError, OSError):
            async with http.get(f"{self._url}/health", timeout=timeout, allow_redirects=False) as response:
                await response.read()
                return response.ok
        return False


async def _received(work: Awaitable[T], interrupter: Interrupter, address: str) -> T:
    try:
        return await interrupter.run(work)
    except aiohttp.ClientConnectorError as error:
        raise SamplerUnreachable(f"The sampler at {address} cannot be reached: {error.strerror}.") from None
    except (aiohttp.ClientError, OSError) as error:
        raise SamplerLost(f"The connection to the sampler at {address} broke ({type(error).__name__}).") from None
