"""A handle on one job, which behaves the same on a cluster and on this machine."""

import math
import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune_api.status import Status
from finetune_client import continuing, figures, following
from finetune_client.backend import Backend, StoredJob, Use
from finetune_client.changes import Change, changes_from
from finetune_client.errors import ConnectionLost, FinetuneError, InvalidArgument, JobFailed, JobNotFound, StorageError
from finetune_client.logs import POLL_SECONDS, Logs, LogTail
from finetune_client.run_folder import RunFolder
from finetune_client.transfer.downloads import Wanted, download
from finetune_operator.lifecycle.decision import Event

if TYPE_CHECKING:
    from finetune_client.episodes.stream import Episodes

# Without an operator an edit is still made, and takes effect when there is one.
_ACKNOWLEDGE_SECONDS = 10


class Job:
    """`Client.submit`, `Client.get` and `Client.list` return these."""

    def __init__(self, backend: Backend, stored: StoredJob) -> None:
        self._backend, self._stored = backend, stored

    def __repr__(self) -> str:
        return f"<Job {self.name}>"

    @property
    def name(self) -> str:
        return self._stored.name

    @property
    def namespace(self) -> str:
        return self._stored.namespace

    @property
    def manifest(self) -> dict[str, Any]:
        """The whole object as it was last read, with its status."""
        return self._stored.manifest

    @property
    def status(self) -> Status:
        """The job's present status, which is read anew each time."""
        return self._refresh().status

    def wait(self, timeout: float | None = None) -> Status:
        """Shows the job's progress until it has ended, and returns its final status. A suspended job has not ended.

        It raises JobFailed if the job fails, and TimeoutError after `timeout` seconds. Interrupting it leaves the job
        running.
        """
        display, deadline = self._backend.display, time.monotonic() + (math.inf if timeout is None else timeout)
        try:
            with closing(following.shown_versions(self._backend, self._stored)) as versions:
                for self._stored in versions:
                    if self._stored.is_finished:
                        break
                    if time.monotonic() >= deadline:
                        raise TimeoutError(f"The job {self.name} is {self._stored.status.phase} after {timeout} s.")
        except KeyboardInterrupt:
            display.line(f"Detached, and the job goes on. To come back: finetune status {self.arguments} --follow")
            raise
        status = self._stored.status
        if status.phase == "Failed":
            raise JobFailed(self.name, status)
        display.event(Event(str(status.reason), str(status.message)))
        display.lines(figures.results(status, self._stored.spec.get("method", "sft"), self.arguments))
        return status

    @property
    def arguments(self) -> str:
        """What names this job on the command line."""
        return f"{self.name}{self._backend.options_for(self._stored)}"

    def metrics(self) -> list[dict[str, Any]]:
        """Returns the lines of metrics.jsonl, one for each finished step."""
        if not self._last_known().status.attempt:
            return []
        with self.run_folder() as folder:
            return folder.metrics()

    def answers(self, step: int | None = None) -> list[dict[str, Any]]:
        """Returns the model's scored answers to the held-out rows at that step, or else at the latest evaluation."""
        with self.run_folder() as folder:
            return folder.answers(step)

    def logs(self, follow: bool = False) -> Logs:
        """Returns the ranks' lines. With `follow`, iterating goes on across attempts until the job has ended."""
        return Logs(lambda: self._log_lines(follow))

    def episodes(self) -> "Episodes":
        """Iterate over this with `async for` to be the agent of a job with `grpo.agent.external`.

        The loop outlasts the job's interruptions, ends when the job succeeds, and raises JobFailed if it fails.
        """
        # Only an agent's script waits for the OpenAI library to load.
        from finetune_client.episodes.stream import Episodes

        return Episodes(self._backend, self._refresh())

    async def run_agent(self, episode: Callable[..., Any], concurrency: int = 64) -> None:
        """Runs the job's episodes with a function such as `grpo.agent.entrypoint` would name, until the job has ended.

        An exception fails its episode alone. A `def` runs in threads.
        """
        from finetune_client.episodes.agent_runner import run_agent

        if not callable(episode):
            raise InvalidArgument(f"run_agent takes the agent's function itself, and not a {type(episode).__name__}.")
        if not isinstance(concurrency, int) or concurrency < 1:
            raise InvalidArgument(f"concurrency is the number of episodes at once, from 1, and not {concurrency!r}.")
        await run_agent(self.episodes(), episode, concurrency, self._backend.display)

    def download(
        self, to: str | os.PathLike[str], *, best: bool = False, step: int | None = None, merge: bool = False
    ) -> Path:
        """Puts the trained model into the new or empty folder `to`, and returns that.

        `best` and `step` take a checkpoint in place of the final model, and `merge` folds an adapter into its base.
        """
        return download(self._backend, self._last_known(), Path(to).expanduser(), Wanted(best, step, merge))

    def suspend(self) -> Status:
        """Has the job save a checkpoint and free its workers, and waits for that."""
        return self._set_suspended(True, lambda job: job.status.phase == "Suspended" or job.is_finished)

    def resume(self) -> Status:
        """Has a suspended or failed job go on from its newest checkpoint."""
        return self._set_suspended(False, lambda job: True)

    def delete(self) -> None:
        """Stops and deletes the job. Its run folder stays, so the same job resumes if it is submitted again."""
        self._backend.delete(self._stored)

    def continued(self, name: str | None = None, set: Mapping[str, Any] | Sequence[Change] | None = None) -> "Job":
        """Submits a new job that goes on from this one's newest checkpoint, with the changes in `set`."""
        parent = self._refresh()
        definition = continuing.of_job(parent, self._backend.inputs_folder(parent), name, changes_from(set))
        if (code := definition.job.spec.code) and code.path in definition.inherited_paths:
            self._backend.display.line(f"The job keeps the code of {self.name}. For yours, add --set code.path=DIR.")
        return Job(self._backend, self._backend.submit([definition])[0])

    @contextmanager
    def run_folder(self, use: Use = Use.READ) -> Iterator[RunFolder]:
        """Opens the job's run folder. On a claim, that takes a pod for as long as it is open."""
        job = self._last_known()
        with self._backend.storage(job, use) as storage:
            yield RunFolder(storage.at(storage.run_location), job.status)

    def _refresh(self) -> StoredJob:
        self._stored = following.latest(self._backend, self._stored)
        return self._stored

    def _last_known(self) -> StoredJob:
        """A job's files outlive it, as when ttlSecondsAfterFinished has passed."""
        with suppress(JobNotFound):
            self._refresh()
        return self._stored

    def _set_suspended(self, suspended: bool, is_done: Callable[[StoredJob], bool]) -> Status:
        job = self._refresh()
        if job.is_finished and (suspended or job.status.phase == "Succeeded"):
            return job.status
        self._stored = self._backend.set_suspended(job, suspended)
        deadline = time.monotonic() + _ACKNOWLEDGE_SECONDS
        for self._stored in following.versions(self._backend, self._stored):  # noqa: B020
            is_undone = self._stored.spec.get("suspend", False) != suspended
            if is_undone or (is_done(self._stored) if self._stored.is_current else time.monotonic() > deadline):
                break
        return self._stored.status

    def _log_lines(self, follow: bool) -> Iterator[str]:
        tail, job = LogTail(), self._last_known()
        if follow and not job.is_finished and not job.spec.get("suspend"):
            yield from self._follow_logs(tail)
        if self._last_known().status.attempt:
            with self.run_folder() as folder:
                yield from tail.new_lines(folder)
        if tail.is_empty:
            yield from self._backend.worker_output(self._stored)

    def _follow_logs(self, tail: LogTail) -> Iterator[str]:
        def has_ended() -> bool:
            try:
                return self._refresh().is_finished
            except JobNotFound:
                return True

        # Whatever this cannot read, the loop below does later.
        if self._stored.status.run_id:
            with suppress(FinetuneError), self.run_folder() as folder:
                yield from tail.new_lines(folder)
        while True:
            # Between attempts there may be no worker to read through.
            with suppress(ConnectionLost, StorageError):
                if has_ended():
                    return
                with self.run_folder(Use.FOLLOW) as folder:
                    yield from tail.follow(folder, has_ended)
            time.sleep(POLL_SECONDS)
