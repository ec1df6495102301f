"""The Python client for FineTuneJobs, and the `finetune` command over it. It imports no training library.

`Client` and `Job` hold what is the same everywhere. `cluster/` and `local/` are their two backends, `transfer/` moves
files, `episodes/` serves an external agent, and `cli/` is the command line.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from finetune_client.errors import (
    EpisodeOver,
    FinetuneError,
    InvalidArgument,
    InvalidInput,
    JobFailed,
    JobFileError,
    JobNotFound,
)

if TYPE_CHECKING:
    from finetune_client.client import Client
    from finetune_client.episodes.task import Task
    from finetune_client.job import Job

__all__ = [
    "Client",
    "EpisodeOver",
    "FinetuneError",
    "InvalidArgument",
    "InvalidInput",
    "Job",
    "JobFailed",
    "JobFileError",
    "JobNotFound",
    "Task",
]

# These are imported on first use, because every command imports this package and most need none of them.
_MODULES = {"Client": "client", "Job": "job", "Task": "episodes.task"}
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
