"""Keeps the latest report of each of a job's agents, by long polling."""

import asyncio
import time
from collections.abc import Callable, Mapping

import aiohttp

from finetune_api.messages import Report
from finetune_api.status import Cause
from finetune_operator.lifecycle.seen import UNREACHABLE

_RETRY_SECONDS = (0.1, 2.0)
# An agent takes a moment to listen after its container has started.
_PATIENCE_SECONDS = 15
_MAX_REPORT_BYTES = 2**16


def agent_session() -> aiohttp.ClientSession:
    # Every agent holds one connection open, so the usual limit of 100 would starve the rest.
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


class Agents:
    def __init__(self, session: aiohttp.ClientSession, wake: Callable[[], None], progress_seconds: float) -> None:
        """A change of state arrives at once, and mere progress every `progress_seconds`."""
        self._session, self._wake, self._progress_seconds = session, wake, progress_seconds
        self._polls: dict[str, asyncio.Task[None]] = {}
        self.reports: dict[str, Report] = {}
        self.unreachable: dict[str, Cause] = {}

    def follow(self, addresses: Mapping[str, tuple[str, int]]) -> None:
        """Polls these agents and no others."""
        for name in self._polls.keys() - addresses.keys():
            self._polls.pop(name).cancel()
            self.unreachable.pop(name, None)
        for name in addresses.keys() - self._polls.keys():
            self._polls[name] = asyncio.create_task(self._poll(name, *addresses[name]))

    def remember_only(self, names: set[str]) -> None:
        self.reports = {name: report for name, report in self.reports.items() if name in names}

    async def _poll(self, name: str, host: str, port: int) -> None:
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/status"
        heard_at = time.monotonic()
        while True:
            try:
                report = await self._fetch(url, self.reports.get(name))
            except (aiohttp.ClientError, TimeoutError, ValueError):
                silence = time.monotonic() - heard_at
                if silence > _PATIENCE_SECONDS and name not in self.unreachable:
                    message = f"Worker {name} does not answer at {url}. Check its node, and any network policy."
                    self.unreachable[name] = Cause(kind="Waiting", reason=UNREACHABLE, message=message)
                    self._wake()
                await asyncio.sleep(_RETRY_SECONDS[name in self.unreachable])
                continue
            heard_at = time.monotonic()
            if self.unreachable.pop(name, None) or report != self.reports.get(name):
                self.reports[name] = report
                self._wake()

    async def _fetch(self, url: str, last: Report | None) -> Report:
        async with self._session.get(
            url,
            params={"after": last.revision if last else -1, "wait": self._progress_seconds},
            timeout=aiohttp.ClientTimeout(total=self._progress_seconds + 10, sock_connect=5),
            allow_redirects=False,
            raise_for_status=True,
            auto_decompress=False,
        ) as response:
            if response.content_length is None or response.content_length > _MAX_REPORT_BYTES:
                raise ValueError("not a report")
            return Report.model_validate_json(await response.read())
