"""Looks for a missing file or a wrong column before a job starts, in a moment and without torch."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

from finetune_api.job import FineTuneJob
from finetune_api.messages import Outcome
from finetune_worker.common.errors import InvalidCode, InvalidData, InvalidModel

log = logging.getLogger(__name__)


def first_problem(
    job: FineTuneJob, folder: Path, run_folder: str | Path | None = None, *, may_be_elsewhere: bool = False
) -> Outcome | None:
    """Returns the outcome that the job would fail with, if the start of its local files shows one.

    Relative paths start from `folder`. A run that has begun in `run_folder`, a path or an s3:// URI, may go on from its
    tokenised data, and so may a job with `continueFrom`, so neither is refused. With `may_be_elsewhere`, a path that is
    not on this machine is taken to be on the cluster's storage.
    """
    if job.spec.continue_from:
        return None
    try:
        with TemporaryDirectory(prefix="finetune-") as cache:
            return _first_problem(job, folder, str(run_folder) if run_folder else None, may_be_elsewhere, Path(cache))
    except Exception as error:  # Such as a reader that is not installed. The job meets any real fault, and words it.
        log.debug("The job's files could not be looked at: %r", error)
        return None


def _first_problem(
    job: FineTuneJob, folder: Path, run_folder: str | None, may_be_elsewhere: bool, cache: Path
) -> Outcome | None:
    from finetune_worker.commands import preflight
    from finetune_worker.run import identity
    from finetune_worker.storage.paths import Inputs, store_at

    inputs = Inputs(str(folder.absolute()), cache)
    try:
        if not may_be_elsewhere:
            preflight.require_model_and_code(job.spec, inputs)
        preflight.require_readable_data(job.spec, inputs, may_be_elsewhere)
    except (InvalidCode, InvalidData, InvalidModel) as problem:
        # The run folder is looked at last, since it may be in a bucket.
        return None if run_folder and store_at(run_folder, cache).exists(identity.FILE) else problem.outcome()
    return None
