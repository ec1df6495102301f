"""Spreads requests over samplers that come and go, and moves a request whose sampler is lost to another."""

import asyncio
import logging
import threading
import time
from collections import Counter, OrderedDict
from collections.abc import AsyncGenerator, Callable, Collection, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field

from finetune_worker.inference.base import TokenRequest, Tokens, TokenSampler
from finetune_worker.inference.interruption import Interrupter, SamplerFailed, SamplerLost, SamplerUnreachable
from finetune_worker.inference.resumption import Resumable

log = logging.getLogger(__name__)

# A request may be what kills its samplers, so it is given up after this many failures.
MAX_FAILURES = 4
# A member that leaves the list has as a rule been scaled away or preempted, which says little about the request.
_MAX_MOVES = 32
_POLL_SECONDS = 0.05
# A member that was lost gets no request for this long, in which it may leave the list.
_REST_SECONDS = 0.5
_REMEMBERED_SESSIONS = 2**16

Members = Callable[[], Mapping[str, TokenSampler]]


class _MemberLeft(SamplerLost):
    pass


class Balancer:
    """Knows the members' loads and sessions. Pools of the same members share one. Any thread may use it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loads: Counter[str] = Counter()
        self._sessions: OrderedDict[str, str] = OrderedDict()
        self._rests_until: dict[str, float] = {}

    def available(self, names: Collection[str]) -> list[str]:
        now = time.monotonic()
        with self._lock:
            self._rests_until = {name: end for name, end in self._rests_until.items() if end > now}
            return [name for name in names if name not in self._rests_until]

    def rest(self, name: str) -> None:
        with self._lock:
            self._rests_until[name] = time.monotonic() + _REST_SECONDS

    @contextmanager
    def placing(self, names: Collection[str], session: str | None) -> Iterator[str]:
        """Gives the session's member if it is among these, or else the least busy, and counts the call on it."""
        with self._lock:
            name = self._sessions.pop(session, None) if session else None
            if name is None or name not in names:
                name = min(names, key=self._loads.__getitem__)
            if session:
                self._sessions[session] = name
                if len(self._sessions) > _REMEMBERED_SESSIONS:
                    self._sessions.popitem(last=False)
            self._loads[name] += 1
        try:
            yield name
        finally:
            with self._lock:
                self._loads -= {name: 1}


@dataclass
class _Watch:
    """One event loop's view of the list, which a single task polls however many calls there are."""

    interrupters: dict[str, Interrupter] = field(default_factory=dict)
    # This is set, and replaced, whenever a poll finds a member that can take requests.
    has_member: asyncio.Event = field(default_factory=asyncio.Event)
    calls: int = 0
    task: asyncio.Task[None] | None = None


class SamplerPool:
    """`members` gives the samplers that can take requests now, by name. It has to be quick, and may raise.

    A request waits for as long as no member can be reached. One that fails again and again raises SamplerFailed.
    """

    def __init__(self, members: Members, balancer: Balancer | None = None) -> None:
        self._members, self._balancer = members, balancer or Balancer()
        self._watches: dict[asyncio.AbstractEventLoop, _Watch] = {}

    async def generate(self, request: TokenRequest) -> AsyncGenerator[Tokens, None]:
        completion, failed_on, moves = Resumable(request), list[str](), 0
        with self._watching() as watch:
            while True:
                members = await self._available(watch)
                untried = [name for name in members if name not in failed_on]
                with self._balancer.placing(untried or members, request.session) as name:
                    interrupter = watch.interrupters.setdefault(name, Interrupter())
                    try:
                        async with aclosing(completion.rest_from(members[name])) as pieces:
                            while piece := await interrupter.run(anext(pieces, None)):
                                yield piece
                        return
                    except SamplerFailed as error:
                        failure = error
                if isinstance(failure, _MemberLeft):
                    moves += 1
                elif not isinstance(failure, SamplerUnreachable):
                    failed_on.append(name)
                if len(failed_on) >= MAX_FAILURES or moves >= _MAX_MOVES:
                    raise SamplerFailed(
                        f"A request with a prompt of {len(request.prompt)} tokens has failed {len(failed_on) + moves} "
                        f"times, last on {name}. {failure}"
                    )
                log.debug("A request has failed on %s, and is sent again. %s", name, failure)
                if isinstance(failure, SamplerLost):
                    self._balancer.rest(name)
                elif len(untried) <= 1:
                    await asyncio.sleep(_REST_SECONDS)

    async def _available(self, watch: _Watch) -> dict[str, TokenSampler]:
        while True:
            members = self._members()
            if names := self._balancer.available(members):
                return {name: members[name] for name in names}
            await watch.has_member.wait()

    @contextmanager
    def _watching(self) -> Iterator[_Watch]:
        loop = asyncio.get_running_loop()
        if not (watch := self._watches.get(loop)):
            watch = self._watches[loop] = _Watch()
            watch.task = loop.create_task(self._poll(watch))
        watch.calls += 1
        try:
            yield watch
        finally:
            watch.calls -= 1
            if not watch.calls and watch.task:
                watch.task.cancel()
                del self._watches[loop]

    async def _poll(self, watch: _Watch) -> None:
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            try:
                names, wakes = self._members().keys(), False
            except Exception:  # Each call will meet the error for itself.
                names, wakes = dict[str, TokenSampler]().keys(), True
            for name in watch.interrupters.keys() - names:
                watch.interrupters.pop(name).interrupt(_MemberLeft(f"The sampler {name} has gone."))
            if wakes or self._balancer.available(names):
                watch.has_member.set()
                watch.has_member = asyncio.Event()
