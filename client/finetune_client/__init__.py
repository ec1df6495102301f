"""The Python client for FineTuneJobs, and the `finetune` command over it. It imports no training library.

`Client` and `Job` hold what is the same everywhere. `cluster/` and `local/` are their two backends, `transfer/` moves
files, and `cli/` is the command line.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from finetune_client.errors import FinetuneError, InvalidArgument, InvalidInput, JobFailed, JobFileError, JobNotFound

if TYPE_CHECKING:
    from finetune_client.client import Client
    from finetune_client.job import Job

__all__ = [
    "Client",
    "FinetuneError",
    "InvalidArgument",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobFileError",
    "JobNotFound",
]

# These two are imported on first use, because every command imports this package and most need neither.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in ("Client", "Job"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{name.lower()}"), name)
