"""Jobs on this machine. Each has a runner, a process that outlives the client and plays the operator for that job."""

import fcntl
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path

from finetune_api import API_VERSION, KIND
from finetune_api.spec import WHAT
from finetune_client.backend import FOREGROUND_ANNOTATION, Backend, StoredJob, Use
from finetune_client.definition import JobDefinition
from finetune_client.display import Display
from finetune_client.errors import AlreadyTrained, InvalidArgument, JobNotFound
from finetune_client.local.checks import edited_input, require_inputs, require_runnable
from finetune_client.local.record import FOLDER, INPUTS_ANNOTATION, Record
from finetune_client.run_folder import RunFolder
from finetune_client.storage import Storage, explaining_storage_errors, run_location
from finetune_operator.lifecycle.decision import Event
from finetune_operator.lifecycle.phases import set_phase
from finetune_operator.manifests import Manifest
from finetune_worker.common.errors import RunMismatch
from finetune_worker.run import identity

_POLL_SECONDS = 0.2
_RUNNER_LOST = "RunnerLost"


class MachineBackend(Backend):
    def __init__(self, display: Display, storage: Path) -> None:
        super().__init__(display)
        self._storage = storage

    def submit(self, definitions: Sequence[JobDefinition]) -> list[StoredJob]:
        for definition in definitions:
            require_runnable(definition, self._storage)
            require_inputs(definition, self._storage)
            self._require_editable(definition)
        return [self._submit(definition) for definition in definitions]

    def get(self, name: str, namespace: str | None = None) -> StoredJob:
        record = self._record(name)
        # A runner writes its last status before it goes, and a new one is counted before the edit that needs it.
        had_runner, manifest = record.has_runner, record.read()
        if not manifest:
            raise JobNotFound(
                f"There is no job {name} in {self._storage}: `finetune list --local` shows those there are."
            )
        job = StoredJob(manifest)
        is_at_rest = job.is_finished or (job.is_current and job.status.phase == "Suspended" and job.spec.get("suspend"))
        if had_runner or is_at_rest or record.has_runner:
            return job
        status = job.status.model_copy(update={"observed_generation": manifest["metadata"]["generation"]})
        cure = "Run the job again, or resume it" if job.is_foreground else "Resume the job, or wait for it"
        message = f"The process that ran the job was ended, or the machine restarted. {cure}."
        set_phase(status, ("Suspended", _RUNNER_LOST, message), datetime.now(UTC))
        return StoredJob(manifest | {"status": status.to_dict()})

    def jobs(self, all_namespaces: bool = False) -> list[StoredJob]:
        found = []
        for folder in sorted((self._storage / FOLDER).glob("*")):
            with suppress(JobNotFound):
                found.append(self.get(folder.name))
        return found

    def versions_after(self, job: StoredJob) -> Iterator[StoredJob]:
        # A cluster would recover such a job by itself.
        if job.status.reason == _RUNNER_LOST:
            self._edit(job.manifest)
        time.sleep(_POLL_SECONDS)
        yield from ()

    def events(self, job: StoredJob) -> dict[str, Event]:
        return {str(number): event for number, event in enumerate(self._record(job.name).events())}

    def set_suspended(self, job: StoredJob, suspended: bool) -> StoredJob:
        return self._edit(job.manifest | {"spec": job.spec | {"suspend": suspended}})

    def delete(self, job: StoredJob) -> None:
        record = self._record(job.name)
        if not (manifest := record.read()) or StoredJob(manifest).uid != job.uid:
            return
        # As in a pod that is deleted, the workers save before they stop.
        record.write(_next_generation(manifest | {"spec": manifest["spec"] | {"suspend": True}}))
        with record.locked("alive"):
            shutil.rmtree(record.folder)

    @contextmanager
    def storage(self, job: StoredJob, use: Use) -> Iterator[Storage]:
        with explaining_storage_errors():
            yield Storage(str(self._storage), run_location(job.spec, str(self._storage), job.namespace, job.name))

    def worker_output(self, job: StoredJob) -> Iterator[str]:
        with suppress(FileNotFoundError):
            yield from self._record(job.name).output.read_text(encoding="utf-8", errors="replace").splitlines()

    def inputs_folder(self, job: StoredJob) -> Path | None:
        return Path(job.manifest["metadata"]["annotations"][INPUTS_ANNOTATION])

    def options_for(self, job: StoredJob) -> str:
        return f" --local {shlex.quote(str(self._storage))}"

    def _record(self, name: str) -> Record:
        return Record(self._storage / FOLDER / name)

    def _require_editable(self, definition: JobDefinition) -> None:
        manifest = self._record(definition.name).read()
        if manifest and (existing := StoredJob(manifest)).status.run_id:
            old, new = existing.parsed().spec, definition.job.spec
            for field in WHAT:
                if getattr(old, field) != getattr(new, field):
                    raise AlreadyTrained(definition.name, f"spec.{type(old).model_fields[field].alias}")
            # On a cluster an edited file has another path, so the API server refuses it in the same way.
            with self.storage(existing, Use.READ) as storage, suppress(RunMismatch):
                recorded = identity.read(RunFolder(storage.at(storage.run_location)))
                if field_name := recorded and edited_input(definition, recorded):
                    raise AlreadyTrained(definition.name, f"spec.{field_name}")

    def _submit(self, definition: JobDefinition) -> StoredJob:
        job, existing = definition.job, self._record(definition.name).read()
        created = {"uid": job.metadata.uid, "generation": 0, "creationTimestamp": f"{datetime.now(UTC):%FT%TZ}"}
        metadata = {"namespace": job.metadata.namespace, **created, **(existing or {}).get("metadata", {})}
        metadata |= definition.metadata
        metadata["annotations"] = metadata.get("annotations", {}) | {INPUTS_ANNOTATION: str(definition.folder)}
        stored = self._edit({"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "spec": definition.spec})
        self.display.line(f"{'Applied' if existing else 'Submitted'} the job {stored.name} on this machine.")
        return stored

    def _edit(self, manifest: Manifest) -> StoredJob:
        """A runner that is at work takes up the edit. The new one waits for its turn, and may find nothing to do."""
        record = self._record(name := manifest["metadata"]["name"])
        try:
            record.folder.mkdir(parents=True, exist_ok=True)
            with record.locked("alive", fcntl.LOCK_SH) as alive, record.output.open("ab") as output:
                record.write(_next_generation(_in_background(manifest)))
                runner = subprocess.Popen(
                    [sys.executable, "-P", "-m", "finetune_client.local.runner", str(record.folder)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[alive.fileno()],
                    start_new_session=True,
                )
        except OSError as error:
            raise InvalidArgument(f"{record.folder} cannot be written: {error.strerror}.") from None
        # The thread only keeps the runner from becoming a zombie.
        threading.Thread(target=runner.wait, daemon=True).start()
        return self.get(name)


def _in_background(manifest: Manifest) -> Manifest:
    if not StoredJob(manifest).is_foreground:
        return manifest
    annotations = manifest["metadata"]["annotations"] | {FOREGROUND_ANNOTATION: "false"}
    return manifest | {"metadata": manifest["metadata"] | {"annotations": annotations}}


def _next_generation(manifest: Manifest) -> Manifest:
    metadata = manifest["metadata"]
    return manifest | {"metadata": metadata | {"generation": metadata["generation"] + 1}}
