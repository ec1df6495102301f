"""Lets `Client.local` find a job that `finetune run` drives in a terminal, which an external agent's script needs."""

import fcntl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime
from pathlib import Path

from finetune_api import API_VERSION, KIND
from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_client.backend import FOREGROUND_ANNOTATION, StoredJob
from finetune_client.definition import JobDefinition
from finetune_client.errors import InvalidArgument
from finetune_client.local.driver import Observer
from finetune_client.local.record import FOLDER, INPUTS_ANNOTATION, Record
from finetune_operator.lifecycle.decision import Event


class ForegroundRecord:
    """Passes all on to another observer, and keeps the job's record as a runner would."""

    def __init__(self, record: Record, job: FineTuneJob, observer: Observer) -> None:
        self._record, self._job, self._observer = record, job, observer
        self._status: Status | None = None

    def latest(self) -> FineTuneJob:
        """Returns the job as a client may have suspended or edited it."""
        if (manifest := self._record.read()) and manifest["metadata"]["generation"] != self._job.metadata.generation:
            self._job = StoredJob(manifest | {"metadata": manifest["metadata"] | {"labels": {}}}).parsed()
        return self._job

    def output(self, text: str) -> None:
        self._observer.output(text)

    def event(self, event: Event) -> None:
        self._record.add_event(event)
        self._observer.event(event)

    def status(self, status: Status) -> None:
        if status != self._status:
            self._record.write_status(status)
        self._status = status
        self._observer.status(status)


@contextmanager
def recorded(definition: JobDefinition, storage: Path, observer: Observer) -> Iterator[ForegroundRecord]:
    """Each `finetune run` is a new job, which replaces the record of an earlier one of its name."""
    record, job = Record(storage / FOLDER / definition.name), definition.job
    if record.has_runner:
        raise InvalidArgument(
            f"The job {definition.name} is already running in {storage}. Connect your script to that one, or stop it "
            f"first: finetune suspend {definition.name} --local {storage}"
        )
    with ExitStack() as locks:
        try:
            record.folder.mkdir(parents=True, exist_ok=True)
            locks.enter_context(record.locked("alive", fcntl.LOCK_SH))
            locks.enter_context(record.locked("turn"))
            (record.folder / "events.jsonl").unlink(missing_ok=True)
            record.write_status(Status())
            record.write(_manifest(definition))
        except OSError as error:
            raise InvalidArgument(f"{record.folder} cannot be written: {error.strerror}.") from None
        yield ForegroundRecord(record, job, observer)
        # Stopped by a signal, the job is at rest. It would otherwise show as one whose process was lost.
        if (manifest := record.read()) and StoredJob(manifest).status.phase == "Suspended":
            record.write(manifest | {"spec": manifest["spec"] | {"suspend": True}})


def _manifest(definition: JobDefinition) -> dict:
    given = definition.job.metadata
    metadata = definition.metadata | {"namespace": given.namespace, "uid": given.uid, "generation": given.generation}
    metadata["creationTimestamp"] = f"{datetime.now(UTC):%FT%TZ}"
    own = {INPUTS_ANNOTATION: str(definition.folder), FOREGROUND_ANNOTATION: "true"}
    metadata["annotations"] = definition.metadata.get("annotations", {}) | own
    return {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": definition.spec}
