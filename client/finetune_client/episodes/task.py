"""One episode, as the user's script sees it."""

import asyncio
import math
import reprlib
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import openai

from finetune_api import episode_leases as leases
from finetune_client.episodes.gateway import GONE
from finetune_client.episodes.lease_table import Held
from finetune_client.episodes.session import Session
from finetune_client.errors import EpisodeOver, InvalidArgument

_LONGEST_PROBLEM, _LONGEST_TRACEBACK = 500, 20_000
# Computing an advantage squares the rewards, which must not overflow.
_LARGEST_REWARD = 1e100


class Task:
    """An episode to run: call the model through `client`, and then report with `finish` or `fail`."""

    def __init__(self, session: Session, held: Held) -> None:
        self._session, self._held, lease = session, held, held.lease
        # The row's columns, and its file and line.
        self.row: dict[str, Any] = lease.row
        self.where: str = lease.where
        # The episode's number within its row's group.
        self.generation: int = lease.generation
        # The step that will train on the episode, or the one that is being evaluated.
        self.step: int = lease.step
        self.is_evaluation: bool = lease.is_evaluation
        self.seed: int = lease.seed
        self.model: str = lease.model
        self.base_url: str = session.gateway.base_url(lease.episode)
        self.api_key: str = session.gateway.api_key
        self._client: openai.AsyncOpenAI | None = None
        self._is_reported = False
        weakref.finalize(self, session.note_dropped, lease.episode)

    def __repr__(self) -> str:
        return f"<Task step {self.step}, {self.where}, generation {self.generation}>"

    @property
    def client(self) -> openai.AsyncOpenAI:
        """A client for this episode alone. Its calls have no timeout, since they wait out any interruption."""
        if not self._client:
            # This is plain HTTP on loopback, so it needs no proxy, and no certificates, which are slow to load.
            http = openai.DefaultAsyncHttpxClient(verify=False, trust_env=False)
            client = _EpisodeClient(base_url=self.base_url, api_key=self.api_key, timeout=None, http_client=http)
            client.why_over, self._client = _reason_for_end(self._session), client
        return self._client

    @property
    def is_lost(self) -> bool:
        """Whether the job has given the episode up. Calls are still answered, but nothing is trained on them."""
        return self._held.lost.done()

    async def until_lost(self) -> None:
        """Waits until the job has given the episode up, so that a costly agent can be cancelled."""
        await asyncio.wrap_future(self._held.lost)

    async def finish(self, reward: float | None = None) -> bool:
        """Returns True once the job has the reward, and False if the episode was lost meanwhile.

        None leaves the episode to the job's `grpo.rewards`.
        """
        return await self._report(leases.Finish(episode=self._held.lease.episode, reward=self._checked(reward)))

    async def fail(self, error: BaseException | str) -> bool:
        """Has the job leave the episode out of its group, and count it as failed. It returns as `finish` does."""
        if isinstance(error, BaseException):
            problem, trace = f"raised {type(error).__name__}: {error}", "".join(traceback.format_exception(error))
        else:
            problem, trace = f"gave up: {error}", ""
        episode, trace = self._held.lease.episode, trace[-_LONGEST_TRACEBACK:]
        return await self._report(leases.Finish(episode=episode, failure=problem[:_LONGEST_PROBLEM], traceback=trace))

    async def _report(self, finish: leases.Finish) -> bool:
        if self._is_reported:
            raise InvalidArgument(f"{self} has been finished already: call finish() or fail() once for each task.")
        self._is_reported = True
        is_taken = await self._session.ask(self._session.table.finish(finish), otherwise=False)
        if not is_taken:
            self._session.say(
                f"An episode of step {self.step} was lost to an interruption or a timeout, so its result is not used."
            )
        if self._client:
            await self._client.close()
        return is_taken

    def _checked(self, reward: Any) -> float | None:
        if reward is None:
            return None
        try:
            # NumPy's and torch's scalars are numbers too, but a text is none even if it spells one.
            if not isinstance(reward, str | bytes) and math.fabs(reward) <= _LARGEST_REWARD:
                return float(reward)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            pass
        cure = " Await the agent first." if asyncio.iscoroutine(reward) else ""
        raise InvalidArgument(
            f"{self.where}: a reward is None or a number within ±1e100, not {reprlib.repr(reward)}.{cure}"
        )


class _EpisodeClient(openai.AsyncOpenAI):
    """Raises JobFailed, and not an HTTP error, from a call that is under way when the job fails."""

    why_over: Callable[[], BaseException] | None = None

    async def request(self, *arguments: Any, **options: Any) -> Any:
        try:
            return await super().request(*arguments, **options)
        except (openai.APIConnectionError, openai.APIStatusError) as error:
            is_over = isinstance(error, openai.APIStatusError) and error.status_code == GONE
            if self.why_over and (is_over or type(error) is openai.APIConnectionError):
                raise self.why_over() from error
            raise


def _reason_for_end(session: Session) -> Callable[[], BaseException]:
    def reason() -> BaseException:
        if session.has_job_ended:
            return session.error or EpisodeOver(f"The job {session.job.name} has succeeded without this episode.")
        return EpisodeOver(
            "The episode is over: it has been finished, or it was given back when the loop over job.episodes() ended. "
            "Keep that loop, or its iterator, for as long as its tasks are at work."
        )

    return reason
