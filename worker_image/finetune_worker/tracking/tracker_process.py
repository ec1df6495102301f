"""The process that loads one tracker's library. It answers rank 0's requests, and ends at its first failure."""

import importlib
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from finetune_worker.common.errors import Overtaken, StorageUnavailable, Superseded
from finetune_worker.common.processes import die_with_parent, name_process
from finetune_worker.storage import paths
from finetune_worker.storage.fence import Fence
from finetune_worker.tracking.protocol import MetricPoint, Misconfigured, TrackedRun, Tracker, TrackerFailure

_LIBRARY_DEFAULTS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    # The client would repeat a request whose answer was lost, and so make a second run.
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",
    # numpy would start a thread for each core.
    "OPENBLAS_NUM_THREADS": "1",
}


def serve(kind: str, rank: Connection) -> None:
    # The import comes first, so that the library loads while the first step runs.
    module = importlib.import_module(f"finetune_worker.tracking.{kind}")
    run: TrackedRun = rank.recv()
    # This process has a store of its own, because the waits of the rank's store show in the job's status.
    store = paths.store_at(run.folder, Path(tempfile.gettempdir()))
    fence = Fence(store, job_uid="", attempt=0, writer=run.writer)
    _check_fence(fence)
    tracker: Tracker = module.connect(run, store)
    rank.send(tracker.first_step)
    sent: dict[str, int] = {}
    while isinstance(request := rank.recv(), list):
        _check_fence(fence)
        tracker.send(list(_unsent(request, sent)))
        rank.send(None)
    _check_fence(fence)
    tracker.end(finished=request)
    rank.send(None)


def _check_fence(fence: Fence) -> None:
    # A storage outage is ignored here. Some trackers do not need the storage, and the others report it themselves.
    with suppress(StorageUnavailable):
        fence.check()


def _unsent(points: list[MetricPoint], sent: dict[str, int]) -> Iterator[MetricPoint]:
    """Drops the metrics that were already sent, since a step is recorded again once it has been evaluated.

    `sent` has each metric's latest step.
    """
    for point in points:
        if metrics := {name: value for name, value in point.metrics.items() if point.step > sent.get(name, 0)}:
            sent |= dict.fromkeys(metrics, point.step)
            yield point._replace(metrics=metrics)


def _as_failure(error: Exception) -> TrackerFailure:
    match error:
        case Superseded() | Overtaken():
            return TrackerFailure(None, permanent=True)
        case ImportError():
            return TrackerFailure(f"{error}. Install finetune-operator with its extra: [worker]", permanent=True)
    return TrackerFailure(str(error).strip() or type(error).__name__, permanent=isinstance(error, Misconfigured))


def main(kind: str, descriptor: int, parent: int) -> None:
    die_with_parent()
    # The parent may have died before the kernel was asked to watch it.
    if os.getppid() != parent:
        return
    name_process(f"track-{kind}")
    os.environ.update(_LIBRARY_DEFAULTS | dict(os.environ))
    rank = Connection(descriptor)
    try:
        serve(kind, rank)
    except Exception as error:
        with suppress(OSError, EOFError):
            rank.send(_as_failure(error))
            # Exiting now could break the rank's request before it has read the cause. The rank kills this process once
            # it has.
            while True:
                rank.recv()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
    # The libraries' exit handlers are skipped, because they wait for their servers.
    os._exit(0)
