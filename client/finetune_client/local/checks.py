"""What is checked before a job starts on this machine."""

import os
from pathlib import Path

from finetune_client.definition import JobDefinition
from finetune_client.errors import InvalidArgument, InvalidInput
from finetune_client.preflight import first_problem
from finetune_client.requirements import require_worker
from finetune_client.storage import run_location


def local_run_location(definition: JobDefinition, storage: Path) -> str:
    return run_location(definition.spec, str(storage.absolute()), definition.job.metadata.namespace, definition.name)


def require_runnable(definition: JobDefinition, storage: Path) -> None:
    require_worker("Running a job")
    if "://" in (location := local_run_location(definition, storage)):
        return
    # On a cluster the job would wait for its storage. In a local run an unwritable folder is a wrong argument.
    existing = next(path for path in (Path(location), *Path(location).parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK):
        raise InvalidArgument(f"--storage {storage}: {existing} is not a folder that you may write to.")


def require_inputs(definition: JobDefinition, storage: Path) -> None:
    if problem := first_problem(definition.job, definition.folder, local_run_location(definition, storage)):
        raise InvalidInput(problem.reason, problem.message)
