"""The job's side of one connected script: the episodes that it holds, and the calls that it makes for them."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from finetune_api import episode_leases as leases
from finetune_worker.episodes.message_socket import MessageSocket
from finetune_worker.rollout.calls import AgentTask, EpisodeAbandoned, EpisodeFailed

_RETRY_SECONDS, _TRIES_AFTER_FAULT = 1, 10


@dataclass(frozen=True)
class _Held:
    task: AgentTask
    # None means that the script has let go of the episode. The future is cancelled if the job ends the episode.
    end: asyncio.Future[leases.Finish | None]


class StrayCall:
    """A call for an episode that is lost, as when the attempt that leased it has died.

    An error would end the user's script. So the call takes a seat, uses the endpoint of whichever episode it is given,
    and abandons that episode, which then starts afresh. The agent thus comes to its end, and its reward is turned down.
    """

    def __init__(self, call: leases.Call, http: aiohttp.ClientSession) -> None:
        self._call, self._http = call, http
        self.answer: asyncio.Future[leases.Answer | None] = asyncio.get_running_loop().create_future()

    @property
    def wants_episodes(self) -> bool:
        return not self.answer.done()

    async def run(self, task: AgentTask) -> float | None:
        answer = None
        try:
            answer = await _forward(self._http, self._call, task)
        finally:
            if not self.answer.done():
                self.answer.set_result(answer)
        raise EpisodeAbandoned("Its endpoint was lent to a call of a lost episode.")


class Script:
    """Has a seat for each episode that the script has asked for."""

    def __init__(
        self,
        socket: MessageSocket,
        http: aiohttp.ClientSession,
        max_calls: int,
        add_seat: Callable[["Script | StrayCall"], None],
    ) -> None:
        self._socket, self._http, self._max_calls, self._add_seat = socket, http, max_calls, add_seat
        self._held: dict[str, _Held] = {}
        self._calls: dict[int, asyncio.Task[None]] = {}
        self.wants_episodes = True

    async def run(self, task: AgentTask) -> float | None:
        if not self.wants_episodes:
            raise EpisodeAbandoned("The script has gone.")
        episode = secrets.token_urlsafe(16)
        held = self._held[episode] = _Held(task, asyncio.get_running_loop().create_future())
        try:
            self._socket.send(self._lease(episode, task))
            finish = await held.end
        except asyncio.CancelledError:
            self._socket.send(leases.Revoked(episode=episode))
            raise
        finally:
            del self._held[episode]
        if not finish:
            raise EpisodeAbandoned("The script has gone, or has given the episode back.")
        self._socket.send(leases.Accepted(episode=episode))
        if finish.failure is not None:
            raise EpisodeFailed(finish.failure, finish.traceback)
        return finish.reward

    def handle(self, message: leases.Message) -> None:
        match message:
            case leases.Want():
                self._add_seat(self)
            case leases.Leaving():
                self.wants_episodes = False
            case leases.Call():
                self._calls[message.call] = asyncio.create_task(self._answer(message))
                self._calls[message.call].add_done_callback(lambda _: self._calls.pop(message.call, None))
            case leases.CancelCall() if message.call in self._calls:
                self._calls[message.call].cancel()
            case leases.Finish():
                self._end(message.episode, message)
            case leases.GiveBack():
                self._end(message.episode, None)

    def close(self) -> None:
        self.wants_episodes = False
        for call in self._calls.values():
            call.cancel()
        for episode in self._held:
            self._end(episode, None)

    def _lease(self, episode: str, task: AgentTask) -> leases.Lease:
        return leases.Lease(
            episode=episode,
            row=task.columns,
            where=task.where,
            generation=task.generation,
            seed=task.seed,
            step=task.step,
            is_evaluation=task.is_evaluation,
            model=task.model,
            max_calls=self._max_calls,
        )

    def _end(self, episode: str, finish: leases.Finish | None) -> None:
        if (held := self._held.get(episode)) and not held.end.done():
            held.end.set_result(finish)

    async def _answer(self, call: leases.Call) -> None:
        self._socket.send(await self._answer_held(call) or await self._answer_stray(call))

    async def _answer_held(self, call: leases.Call) -> leases.Answer | None:
        """Returns None if the episode is lost, or gets lost during the call."""
        if not (held := self._held.get(call.episode)):
            return None
        answer = await _forward(self._http, call, held.task)
        if held.end.done():
            return None
        if answer and not _is_fault(answer):
            return answer
        # A failure has the job look at its sampler, and end the attempt if that is broken.
        fault = answer.body.rpartition("data: {")[2][:300] if answer else "it closed the connection"
        self._socket.send(leases.Revoked(episode=call.episode))
        self._end(
            call.episode, leases.Finish(episode=call.episode, failure=f"met a fault of the job's server: {fault}")
        )
        return None

    async def _answer_stray(self, call: leases.Call) -> leases.Answer:
        faults = 0
        while True:
            self._add_seat(stray := StrayCall(call, self._http))
            if answer := await stray.answer:
                faults += 1
                # An attempt that a fault has broken is gone before the tries are.
                if not _is_fault(answer) or faults >= _TRIES_AFTER_FAULT:
                    return answer
            await asyncio.sleep(_RETRY_SECONDS)


def _is_fault(answer: leases.Answer) -> bool:
    return answer.status >= HTTPStatus.INTERNAL_SERVER_ERROR or 'data: {"error"' in answer.body


async def _forward(http: aiohttp.ClientSession, call: leases.Call, task: AgentTask) -> leases.Answer | None:
    """Returns None if the connection broke. A stream is passed on whole, so that a call can always be made again."""
    headers = {"Authorization": f"Bearer {task.api_key}", "Content-Type": "application/json"}
    url, body = f"{task.base_url}/{call.path}", leases.body_bytes(call.body)
    try:
        async with http.request(call.method, url, data=body, headers=headers) as response:
            text = leases.body_text(await response.read())
    except aiohttp.ClientError:
        return None
    return leases.Answer(call=call.call, status=response.status, content_type=response.content_type, body=text)
