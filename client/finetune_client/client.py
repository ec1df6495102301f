"""The way in from Python: submits and finds jobs, on a cluster or on this machine."""

import builtins
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from finetune_api.base import NAME_PATTERN
from finetune_client.backend import Backend
from finetune_client.changes import Change, changes_from
from finetune_client.definition import JobDefinition, JobSource, settings
from finetune_client.display import Display
from finetune_client.errors import InvalidArgument
from finetune_client.job import Job


class Client:
    """`Client()` uses the current Kubernetes context, and `Client.local()` this machine.

    Progress goes to stderr, or into a notebook's cell, unless `quiet` is true.
    """

    def __init__(self, namespace: str | None = None, context: str | None = None, *, quiet: bool = False) -> None:
        # Only a cluster's client waits for the Kubernetes library to load.
        from finetune_client.cluster.backend import ClusterBackend

        if namespace:
            _require_name(namespace, "namespace")
        self._backend: Backend = ClusterBackend(Display(quiet), namespace, context)

    @staticmethod
    def local(storage: str | os.PathLike[str] = "runs", *, quiet: bool = False) -> "Client":
        """Runs jobs on this machine, in processes that outlive this one. Their run folders are in `storage`."""
        return _LocalClient(Path(storage).expanduser().absolute(), quiet)

    def submit(
        self, job: JobSource, *, name: str | None = None, set: Mapping[str, Any] | Sequence[Change] | None = None
    ) -> Job:
        """Checks a job, uploads the local files that it names, and starts it. A job of that name is edited instead.

        `job` is a file's path, a dict or a FineTuneJob. Its relative paths start from that file, or else from the
        working directory. `set` maps dotted paths below `spec` to values, and None removes a field.
        """
        return self.sweep(job, {}, name=name, set=set)[0]

    def sweep(
        self,
        job: JobSource | JobDefinition,
        values: Mapping[str, Sequence[Any]],
        *,
        name: str | None = None,
        set: Mapping[str, Any] | Sequence[Change] | None = None,
    ) -> builtins.list[Job]:
        """Submits a job for each combination of the paths' `values`, named NAME-1, NAME-2 and so on."""
        definitions = JobDefinition.of(job).edited(changes_from(set), name).sweep(values)
        jobs = [Job(self._backend, stored) for stored in self._backend.submit(definitions)]
        for definition in definitions:
            if definition.swept:
                self._backend.display.line(f"{definition.name}: {settings(definition.swept)}")
        return jobs

    def get(self, name: str) -> Job:
        """Raises JobNotFound if there is no such job."""
        _require_name(name, "job")
        return Job(self._backend, self._backend.get(name))

    def list(self, *, all_namespaces: bool = False) -> builtins.list[Job]:
        return [Job(self._backend, stored) for stored in self._backend.jobs(all_namespaces)]


class _LocalClient(Client):
    def __init__(self, storage: Path, quiet: bool) -> None:
        from finetune_client.local.backend import MachineBackend

        self._backend = MachineBackend(Display(quiet), storage)


def _require_name(name: str, kind: str) -> None:
    if not re.fullmatch(NAME_PATTERN, name):
        raise InvalidArgument(f"{name!r:.80} is no {kind}'s name, which has only a-z, 0-9, and - or . between them.")
