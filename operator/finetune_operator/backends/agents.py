"""Keeps the latest report of each of a job's node agents, by long polling."""

import asyncio
import math
import random
import time
from collections.abc import Callable, Mapping

import aiohttp

from finetune_api.messages import Report
from finetune_api.status import Cause
from finetune_operator.lifecycle.observed import UNREACHABLE
from finetune_operator.lifecycle.roles import settings_of, title

# A node agent takes a moment to listen after its container has started, so it is unreachable only after this long.
_UNREACHABLE_SECONDS = 10
# A poll that fails this much later than its timeout shows that this process stood still, as on a laptop that slept.
_STANDSTILL_SECONDS = 2
_MAX_REPORT_BYTES = 2**16
# Each progress report from an attempt's leader causes a status write, so with many node agents the polls get longer.
_POLLS_PER_SECOND, _MAX_POLL_SECONDS = 80, 50
# A token bucket limits the polls of each node agent: after a burst of changes, there is one poll per interval.
_BURST, _MIN_INTERVAL_SECONDS = 20, 0.5


class AgentClient:
    """The HTTP client for node agents that all jobs share.

    A long poll returns a change of state at once, and mere progress after `progress_seconds` or more.
    """

    def __init__(self, progress_seconds: float) -> None:
        self._progress_seconds = progress_seconds
        # Every long poll holds a connection open, so the usual limit of 100 would starve the other node agents.
        self._session = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        self.target_count = 0

    async def aclose(self) -> None:
        await self._session.close()

    @property
    def poll_seconds(self) -> float:
        return max(self._progress_seconds, min(_MAX_POLL_SECONDS, self.target_count // _POLLS_PER_SECOND))

    def jittered_wait(self, after_a_change: bool) -> float:
        """Returns how long the next long poll may wait, with jitter.

        Many node agents may change together, as when a new operator replica takes over. The wider jitter after a
        change keeps their progress reports from then arriving in waves.
        """
        if after_a_change and self.target_count > _POLLS_PER_SECOND:
            return random.uniform(self._progress_seconds, self._progress_seconds + self.poll_seconds)
        return self.poll_seconds * random.uniform(1, 1.2)

    @property
    def min_interval_seconds(self) -> float:
        return min(_MIN_INTERVAL_SECONDS, self._progress_seconds / 10)

    async def fetch(self, url: str, last: Report | None, wait: float) -> Report:
        async with self._session.get(
            url,
            params={"after": last.revision if last else -1, "wait": f"{wait:.2f}"},
            timeout=aiohttp.ClientTimeout(total=wait + _UNREACHABLE_SECONDS, sock_connect=5),
            allow_redirects=False,
            raise_for_status=True,
            auto_decompress=False,
        ) as response:
            if response.content_length is None or response.content_length > _MAX_REPORT_BYTES:
                raise ValueError("not a report")
            return Report.model_validate_json(await response.read())


class AgentPoller:
    """Polls one job's node agents, and calls `wake` when a report changes or a node agent becomes unreachable."""

    def __init__(self, client: AgentClient, wake: Callable[[], None]) -> None:
        self._client, self._wake = client, wake
        self._polls: dict[str, asyncio.Task[None]] = {}
        self.reports: dict[str, Report] = {}
        self.unreachable: dict[str, Cause] = {}
        # See ObservedState.silences.
        self.silences: dict[str, float] = {}
        self._frozen: set[str] = set()
        self._answered_at = -math.inf

    def set_targets(self, addresses: Mapping[str, tuple[str, int]]) -> None:
        """Polls the node agents at these addresses, by worker name, and stops polling all others."""
        self._client.target_count += len(addresses) - len(self._polls)
        for name in self._polls.keys() - addresses.keys():
            self._polls.pop(name).cancel()
            self.unreachable.pop(name, None)
            self.silences.pop(name, None)
            self._frozen.discard(name)
        for name in addresses.keys() - self._polls.keys():
            self._polls[name] = asyncio.create_task(self._poll(name, *addresses[name]))

    def retain_reports(self, names: set[str]) -> None:
        self.reports = {name: report for name, report in self.reports.items() if name in names}

    async def _poll(self, name: str, host: str, port: int) -> None:
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/status"
        client, failing_since, next_poll_at, has_changed = self._client, None, 0.0, True
        counted_at = 0.0
        while True:
            # After a failed poll, the next one asks for an immediate answer, since any answer shows a recovery.
            asked_at, wait = time.monotonic(), 0 if failing_since else client.jittered_wait(has_changed)
            last = self.reports.get(name)
            try:
                report = await client.fetch(url, last, wait)
            except (aiohttp.ClientError, TimeoutError, ValueError) as error:
                if time.monotonic() - asked_at - wait > _UNREACHABLE_SECONDS + _STANDSTILL_SECONDS:
                    continue
                # Only a poll after a failed one has a new connection. The kernel accepts that for a frozen process.
                is_frozen = bool(failing_since) and type(error) is TimeoutError
                self._frozen = self._frozen | {name} if is_frozen else self._frozen - {name}
                counted_at = counted_at if failing_since else time.monotonic()
                failing_since = failing_since or min(time.monotonic(), asked_at + wait)
                if (failing := time.monotonic() - failing_since) >= _UNREACHABLE_SECONDS:
                    self._mark_unreachable(name, url, answered=isinstance(error, ValueError))
                if (is_frozen or self._answered_at > counted_at) and not isinstance(error, ValueError):
                    counted_at = self._add_silence(name, since=counted_at)
                await asyncio.sleep(min(0.1 + failing / 10, max(1, client.poll_seconds / 5)))
                continue
            failing_since, has_changed = None, not last or last.revision != report.revision
            self._note_answer(name, has_trained=last is not None and last.run.progress != report.run.progress)
            if self.unreachable.pop(name, None) or report != self.reports.get(name):
                self.reports[name] = report
                self._wake()
            next_poll_at = (
                max(next_poll_at, time.monotonic() - _BURST * client.min_interval_seconds) + client.min_interval_seconds
            )
            await asyncio.sleep(max(0, next_poll_at - time.monotonic()))

    def _note_answer(self, name: str, has_trained: bool) -> None:
        self._answered_at = time.monotonic()
        self._frozen.discard(name)
        self.silences.pop(name, None)
        if has_trained:
            # A finished step shows that all ranks reach each other, whichever of their pods the operator reaches.
            self.silences = {each: seconds for each, seconds in self.silences.items() if each in self._frozen}

    def _add_silence(self, name: str, since: float) -> float:
        """Counts the time from `since` until now, which it returns."""
        before, now = self.silences.get(name, 0), time.monotonic()
        # A longer gap than one poll is a time in which nobody answered, or in which this process stood still.
        self.silences[name] = before + min(now - since, _UNREACHABLE_SECONDS + self._client.poll_seconds)
        if self.silences[name] // _UNREACHABLE_SECONDS > before // _UNREACHABLE_SECONDS:
            self._wake()
        return now

    def _mark_unreachable(self, name: str, url: str, answered: bool) -> None:
        if name not in self.unreachable:
            message = (
                f"{title(name)} answers at {url}, but not with a valid report. Check {settings_of(name)}.image."
                if answered
                else f"{title(name)} does not answer at {url}. Check its node, and any network policy."
            )
            self.unreachable[name] = Cause(kind="Waiting", reason=UNREACHABLE, message=message)
            self._wake()
