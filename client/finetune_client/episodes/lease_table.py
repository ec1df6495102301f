"""The episodes that a script holds, the ones that it waits for, and its calls, over any number of connections."""

import asyncio
import concurrent.futures
import itertools
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field

from finetune_api import episode_leases as leases
from finetune_worker.episodes.message_socket import MessageSocket


@dataclass
class Held:
    lease: leases.Lease
    # This is done once the job would no longer take the episode's reward. The user's thread may wait for it.
    lost: concurrent.futures.Future[None] = field(default_factory=concurrent.futures.Future)
    receipt: asyncio.Future[bool] | None = None
    calls: int = 0
    calls_under_way: int = 0
    active_at: float = field(default_factory=time.monotonic)

    def __post_init__(self) -> None:
        # A running future cannot be cancelled by one of those that wait for it.
        self.lost.set_running_or_notify_cancel()

    def lose(self) -> None:
        if not self.lost.done():
            self.lost.set_result(None)
        if self.receipt and not self.receipt.done():
            self.receipt.set_result(False)


# The user's thread waits on this for an episode. It gets None once the script takes no more.
Want = concurrent.futures.Future[Held | None]


def _fulfil(want: Want, held: Held | None) -> bool:
    """Returns False if the user's thread has stopped waiting."""
    if is_waiting := want.set_running_or_notify_cancel():
        want.set_result(held)
    return is_waiting


class LeaseTable:
    """Only the session's event loop uses this."""

    def __init__(self) -> None:
        self.held: dict[str, Held] = {}
        self._socket: MessageSocket | None = None
        self._wants: deque[Want] = deque()
        self._calls: dict[int, tuple[leases.Call, asyncio.Future[leases.Answer | None]]] = {}
        self._call_numbers = itertools.count()
        self.is_leaving = self._is_closed = False

    async def serve(self, socket: MessageSocket) -> None:
        """Returns when the connection has ended. What waits for an episode or an answer then waits for the next one."""
        self._socket = socket
        self._wants = deque(want for want in self._wants if not want.done())
        for message in [leases.Leaving()] if self.is_leaving else [leases.Want()] * len(self._wants):
            socket.send(message)
        for call, _ in self._calls.values():
            socket.send(call)
        try:
            await socket.receive_all(self._handle)
        finally:
            self._socket = None
            for held in self.held.values():
                held.lose()

    def add_want(self, want: Want) -> None:
        if self.is_leaving:
            _fulfil(want, None)
        else:
            self._wants.append(want)
            self._send(leases.Want())

    async def call(self, held: Held, method: str, path: str, body: str) -> leases.Answer | None:
        """Waits for the job through any interruption. It returns None if the episode is over, or the job is."""
        if self._is_closed or held.lease.episode not in self.held:
            return None
        call = leases.Call(
            call=next(self._call_numbers), episode=held.lease.episode, method=method, path=path, body=body
        )
        answer: asyncio.Future[leases.Answer | None] = asyncio.get_running_loop().create_future()
        self._calls[call.call] = call, answer
        held.calls_under_way += 1
        self._send(call)
        try:
            return await answer
        finally:
            del self._calls[call.call]
            held.calls_under_way, held.active_at = held.calls_under_way - 1, time.monotonic()
            if answer.cancelled() or not answer.done() or not answer.result():
                self._send(leases.CancelCall(call=call.call))

    async def finish(self, finish: leases.Finish) -> bool:
        """Returns whether the job has taken the result."""
        if not (held := self.held.get(finish.episode)):
            return False
        try:
            if held.lost.done():
                return False
            held.receipt = asyncio.get_running_loop().create_future()
            self._send(finish)
            return await held.receipt
        finally:
            self._forget(finish.episode)

    def fail_and_forget(self, finish: leases.Finish) -> None:
        self._send(finish)
        self._forget(finish.episode)

    def give_back(self, episode: str) -> None:
        if held := self.held.get(episode):
            self._send(leases.GiveBack(episode=episode))
            held.lose()
            self._forget(episode)

    def give_back_idle(self, seconds: float) -> None:
        for episode, held in list(self.held.items()):
            if not (held.calls_under_way or held.receipt) and time.monotonic() - held.active_at > seconds:
                self.give_back(episode)

    def leave(self) -> None:
        """Takes no more episodes. Those that are held may still be finished."""
        self.is_leaving = True
        self._send(leases.Leaving())
        for want in self._wants:
            _fulfil(want, None)
        self._wants.clear()

    def close(self) -> None:
        self._is_closed = True
        self.leave()
        for episode in list(self.held):
            self.give_back(episode)

    def _handle(self, message: leases.Message) -> None:
        match message:
            case leases.Lease():
                self._hand_over(message)
            case leases.Answer() if message.call in self._calls:
                with suppress(asyncio.InvalidStateError):
                    self._calls[message.call][1].set_result(message)
            case leases.Accepted() if (held := self.held.get(message.episode)) and held.receipt:
                with suppress(asyncio.InvalidStateError):
                    held.receipt.set_result(True)
            case leases.Revoked() if held := self.held.get(message.episode):
                held.lose()

    def _hand_over(self, lease: leases.Lease) -> None:
        held = self.held[lease.episode] = Held(lease)
        while self._wants:
            if _fulfil(self._wants.popleft(), held):
                return
        self.give_back(lease.episode)

    def _forget(self, episode: str) -> None:
        held = self.held.pop(episode, None)
        for call, answer in self._calls.values() if held and held.calls_under_way else ():
            if call.episode == episode and not answer.done():
                answer.set_result(None)

    def _send(self, message: leases.Message) -> None:
        if self._socket:
            self._socket.send(message)
