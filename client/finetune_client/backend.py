"""What the client needs of a place that runs jobs, which is a cluster or this machine."""

import enum
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import ValidationError

from finetune_api import GROUP
from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_client.definition import JobDefinition
from finetune_client.display import Display
from finetune_client.errors import FinetuneError
from finetune_client.storage import Storage
from finetune_operator.lifecycle.decision import Event
from finetune_operator.manifests import Manifest

# `finetune run` has started this job in a terminal. The value is "true" until a runner is there to take it over.
FOREGROUND_ANNOTATION = f"{GROUP}/foreground"


@dataclass(frozen=True)
class StoredJob:
    """A job as its backend holds it. Its spec stays unparsed, since the cluster's release may be newer than this."""

    manifest: Manifest

    @property
    def name(self) -> str:
        return self.manifest["metadata"]["name"]

    @property
    def namespace(self) -> str:
        return self.manifest["metadata"]["namespace"]

    @property
    def uid(self) -> str:
        return self.manifest["metadata"]["uid"]

    @property
    def spec(self) -> Manifest:
        return self.manifest["spec"]

    @property
    def claim_name(self) -> str | None:
        return self.spec.get("storage", {}).get("claimName")

    @property
    def began_in_foreground(self) -> bool:
        return FOREGROUND_ANNOTATION in self.manifest["metadata"].get("annotations", ())

    @property
    def is_foreground(self) -> bool:
        return self.manifest["metadata"].get("annotations", {}).get(FOREGROUND_ANNOTATION) == "true"

    @cached_property
    def status(self) -> Status:
        return Status.model_validate(self.manifest.get("status", {}))

    @property
    def is_current(self) -> bool:
        """Whether the status describes the latest edit. A failed job that was just revived still says Failed."""
        return self.status.observed_generation >= self.manifest["metadata"].get("generation", 1)

    @property
    def is_finished(self) -> bool:
        return self.status.phase == "Succeeded" or (self.status.phase == "Failed" and self.is_current)

    def parsed(self) -> FineTuneJob:
        try:
            return FineTuneJob.model_validate(self.manifest)
        except ValidationError as error:
            field = ".".join(map(str, error.errors()[0]["loc"]))
            raise FinetuneError(
                f"The job {self.name} has a field that this release does not know ({field}): upgrade finetune-operator."
            ) from None


class Use(enum.Enum):
    """What a job's storage is opened for, which on a cluster decides the pod that it is reached through."""

    # A running worker is preferred, since it needs no time to start.
    READ = enum.auto()
    # Only a running worker will do. A pod of its own could keep a ReadWriteOnce claim from the job's next worker.
    FOLLOW = enum.auto()
    UPLOAD = enum.auto()
    # This is a look that is not worth a long wait.
    GLANCE = enum.auto()
    # A worker will not do, since the export's memory could get it killed.
    EXPORT = enum.auto()


class Backend(ABC):
    def __init__(self, display: Display) -> None:
        self.display = display

    @abstractmethod
    def submit(self, definitions: Sequence[JobDefinition]) -> list[StoredJob]:
        """Creates or edits each job. None starts unless all have passed their checks."""

    @abstractmethod
    def get(self, name: str, namespace: str | None = None) -> StoredJob:
        """Raises JobNotFound if there is no such job."""

    @abstractmethod
    def jobs(self, all_namespaces: bool = False) -> list[StoredJob]: ...

    @abstractmethod
    def versions_after(self, job: StoredJob) -> Iterator[StoredJob]:
        """Yields the job's next versions for a few seconds at most, and ends early if it is deleted."""

    @abstractmethod
    def events(self, job: StoredJob) -> dict[str, Event]:
        """Returns the job's events by an id, oldest first."""

    @abstractmethod
    def set_suspended(self, job: StoredJob, suspended: bool) -> StoredJob:
        """Resuming also starts a failed job again."""

    @abstractmethod
    def delete(self, job: StoredJob) -> None: ...

    @abstractmethod
    def storage(self, job: StoredJob, use: Use) -> AbstractContextManager[Storage]: ...

    def forwarded(self, job: StoredJob, port: int) -> AbstractAsyncContextManager[int]:
        """Yields a loopback port of this machine, at which one connection reaches that loopback port of the leader."""
        return nullcontext(port)

    @abstractmethod
    def worker_output(self, job: StoredJob) -> Iterator[str]:
        """Yields what is left of the node agents' own output, for a job that has no logs in its run folder."""

    @abstractmethod
    def inputs_folder(self, job: StoredJob) -> Path | None:
        """Returns the folder of this machine that the job's relative paths start from, if they do."""

    @abstractmethod
    def options_for(self, job: StoredJob) -> str:
        """Returns the options with which a command finds this job again, each with a space before it."""
