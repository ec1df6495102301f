"""The iterator that `job.episodes()` returns."""

import weakref
from typing import Self

from finetune_client.backend import Backend, StoredJob
from finetune_client.episodes.session import Session
from finetune_client.episodes.task import Task
from finetune_client.errors import InvalidArgument


class Episodes:
    """Yields a task whenever it is asked for one, until the job has ended. Several coroutines may share it.

    It is no async generator, because leaving a loop over one has no effect until the event loop gets to close it.
    """

    def __init__(self, backend: Backend, job: StoredJob) -> None:
        agent = job.spec.get("grpo", {}).get("agent", {}) if job.spec.get("method") == "grpo" else {}
        if not agent.get("external"):
            raise InvalidArgument(
                f"The job {job.name} offers no episodes to a script. That takes `method: grpo` and "
                "`grpo.agent: {external: true}`. To read a run's stored episodes, use `finetune episodes`."
            )
        self._session = Session(backend, job)
        self._leave = weakref.finalize(self, self._session.soon, self._session.table.leave)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Task:
        session = self._session
        if held := await session.take():
            return Task(session, held)
        if session.error:
            raise session.error
        raise StopAsyncIteration

    async def aclose(self) -> None:
        """Takes no more episodes, as leaving the loop does. Those that are not finished soon are given back."""
        self._leave()
