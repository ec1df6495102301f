"""Keeps the latest report of each of a job's agents, by long polling."""

import asyncio
import random
import time
from collections.abc import Callable, Mapping

import aiohttp

from finetune_api.messages import Report
from finetune_api.status import Cause
from finetune_operator.lifecycle.seen import UNREACHABLE

# An agent takes a moment to listen after its container has started.
_PATIENCE_SECONDS = 10
_MAX_REPORT_BYTES = 2**16
# Each leader's answer is a write to the API server, so with many agents progress is asked for less often.
_POLLS_PER_SECOND, _LONGEST_POLL_SECONDS = 80, 50
# An agent that has this many changes to tell at once is then heard only so often.
_BURST, _CHANGE_SECONDS = 20, 0.5


class AgentClient:
    """Shared by all jobs. A change of state arrives at once, and mere progress after `progress_seconds` or more."""

    def __init__(self, progress_seconds: float) -> None:
        self._progress_seconds = progress_seconds
        # Every agent holds one connection open, so the usual limit of 100 would starve the rest.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.followed = 0

    async def aclose(self) -> None:
        await self._session.close()

    @property
    def poll_seconds(self) -> float:
        return max(self._progress_seconds, min(_LONGEST_POLL_SECONDS, self.followed // _POLLS_PER_SECOND))

    def draw_wait(self, after_a_change: bool) -> float:
        """Many agents may change together, as for a new leader. Their progress must not then come in waves."""
        if after_a_change and self.followed > _POLLS_PER_SECOND:
            return random.uniform(self._progress_seconds, self._progress_seconds + self.poll_seconds)
        return self.poll_seconds * random.uniform(1, 1.2)

    @property
    def change_seconds(self) -> float:
        return min(_CHANGE_SECONDS, self._progress_seconds / 10)

    async def fetch(self, url: str, last: Report | None, wait: float) -> Report:
        async with self._session.get(
            url,
            params={"after": last.revision if last else -1, "wait": f"{wait:.2f}"},
            timeout=aiohttp.ClientTimeout(total=wait + _PATIENCE_SECONDS, sock_connect=5),
            allow_redirects=False,
            raise_for_status=True,
            auto_decompress=False,
        ) as response:
            if response.content_length is None or response.content_length > _MAX_REPORT_BYTES:
                raise ValueError("not a report")
            return Report.model_validate_json(await response.read())


class Agents:
    def __init__(self, client: AgentClient, wake: Callable[[], None]) -> None:
        self._client, self._wake = client, wake
        self._polls: dict[str, asyncio.Task[None]] = {}
        self.reports: dict[str, Report] = {}
        self.unreachable: dict[str, Cause] = {}

    def follow(self, addresses: Mapping[str, tuple[str, int]]) -> None:
        """Polls these agents and no others."""
        self._client.followed += len(addresses) - len(self._polls)
        for name in self._polls.keys() - addresses.keys():
            self._polls.pop(name).cancel()
            self.unreachable.pop(name, None)
        for name in addresses.keys() - self._polls.keys():
            self._polls[name] = asyncio.create_task(self._poll(name, *addresses[name]))

    def remember_only(self, names: set[str]) -> None:
        self.reports = {name: report for name, report in self.reports.items() if name in names}

    async def _poll(self, name: str, host: str, port: int) -> None:
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/status"
        client, failing_since, earned_at, has_changed = self._client, None, 0.0, True
        while True:
            # After a failure, any answer is news.
            asked_at, wait = time.monotonic(), 0 if failing_since else client.draw_wait(has_changed)
            last = self.reports.get(name)
            try:
                report = await client.fetch(url, last, wait)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                failing_since = failing_since or min(time.monotonic(), asked_at + wait)
                if (failing := time.monotonic() - failing_since) >= _PATIENCE_SECONDS:
                    self._note_silence(name, url, answers=isinstance(error, ValueError))
                await asyncio.sleep(min(0.1 + failing / 10, max(1, client.poll_seconds / 5)))
                continue
            failing_since, has_changed = None, not last or last.revision != report.revision
            if self.unreachable.pop(name, None) or report != self.reports.get(name):
                self.reports[name] = report
                self._wake()
            earned_at = max(earned_at, time.monotonic() - _BURST * client.change_seconds) + client.change_seconds
            await asyncio.sleep(max(0, earned_at - time.monotonic()))

    def _note_silence(self, name: str, url: str, answers: bool) -> None:
        if name not in self.unreachable:
            message = (
                f"Worker {name} answers at {url}, but not with a valid report. Check workers.image."
                if answers
                else f"Worker {name} does not answer at {url}. Check its node, and any network policy."
            )
            self.unreachable[name] = Cause(kind="Waiting", reason=UNREACHABLE, message=message)
            self._wake()
