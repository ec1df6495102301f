"""`python -m finetune_client.local.runner RECORD`: drives a submitted job until it has ended or is suspended."""

import asyncio
import sys
import traceback
from datetime import UTC, datetime
from pathlib import Path

from finetune_api.job import FineTuneJob
from finetune_api.status import Status
from finetune_api.terminal import printable
from finetune_client.backend import StoredJob
from finetune_client.local.driver import run_locally
from finetune_client.local.record import INPUTS_ANNOTATION, Record
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.phases import set_phase


class _Recorder:
    def __init__(self, record: Record) -> None:
        self._record = record
        self.last: Status | None = None

    def output(self, text: str) -> None:
        print(printable(text), flush=True)

    def event(self, event: Event) -> None:
        self._record.add_event(event)

    def status(self, status: Status) -> None:
        if status != self.last:
            self._record.write_status(status)
        self.last = status


def main(record: Record) -> None:
    if not (manifest := record.read()):
        return
    stored, recorder = StoredJob(manifest), _Recorder(record)
    if stored.is_finished or (stored.is_current and stored.status.phase == "Suspended"):
        return
    job, inputs = _without_labels(stored), Path(manifest["metadata"]["annotations"][INPUTS_ANNOTATION])

    def latest() -> FineTuneJob:
        if found := record.read():
            return _without_labels(StoredJob(found))
        raise SystemExit("The job's record has been removed.")

    try:
        asyncio.run(run_locally(job, record.storage, inputs, recorder, latest))
    except Exception as error:
        # A job that merely lost its runner would be started again, and fail in the same way for ever.
        traceback.print_exc()
        status = (recorder.last or stored.status).model_copy(
            update={"observed_generation": latest().metadata.generation}
        )
        message = f"The process that ran the job has crashed ({error!r:.300}). Its traceback is in {record.output}."
        set_phase(status, ("Failed", "RunnerCrashed", message), datetime.now(UTC))
        status.lifecycle.setback = None
        record.write_status(status)


def _without_labels(job: StoredJob) -> FineTuneJob:
    """A label that names a queue means nothing here."""
    return StoredJob(job.manifest | {"metadata": job.manifest["metadata"] | {"labels": {}}}).parsed()


if __name__ == "__main__":
    with (job_record := Record(Path(sys.argv[1]))).locked("turn"):
        main(job_record)
