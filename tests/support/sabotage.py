"""Makes a real rank die, raise, dawdle or run short of memory at a chosen moment.

Workers import this as `sitecustomize`, or preload it.
The file that SABOTAGE names holds a list of faults. Each has `do`, and `on`: a pattern for the activity that the
rank begins, or for "writing NAME" with all of that file written and nothing yet published. `rank` is optional,
and so is `time`, which picks one of the times that the moment comes, counted from 1.
"""

import json
import os
import re
import resource
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

from finetune_worker.common import heartbeat
from finetune_worker.storage.folder_store import FolderStore

_begin, _writing = heartbeat.begin, FolderStore.writing
_striking, _times = set(), Counter()


def _strike(moment):
    plan = Path(os.environ.get("SABOTAGE", ""))
    _times[moment] += 1
    for fault in json.loads(plan.read_text()) if plan.is_file() else ():
        is_mine = "rank" not in fault or Path("/proc/self/comm").read_text().strip() == f"rank-{fault['rank']}"
        if is_mine and re.fullmatch(fault["on"], moment) and fault.get("time") in (None, _times[moment]):
            match fault["do"]:
                case "die":
                    os.kill(os.getpid(), signal.SIGKILL)
                case "raise":
                    raise ArithmeticError("sabotage")
                case "block":
                    threading.Event().wait()
                case {"blockAfterSignal": number}:
                    os.kill(os.getpid(), number)
                    threading.Event().wait()
                case {"leave": spare}:
                    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
                    resource.setrlimit(resource.RLIMIT_DATA, (used + spare, used + spare))
                case seconds:
                    time.sleep(seconds)


def _begin_and_strike(activity):
    is_new = activity != heartbeat._activity
    _begin(activity)
    # Another thread goes back to the activity that the main one is held up in.
    if is_new and activity not in _striking:
        _striking.add(activity)
        _strike(activity or "")
        _striking.discard(activity)


@contextmanager
def _write_and_strike(store, name):
    with _writing(store, name) as file:
        yield file
        _strike(f"writing {name}")


heartbeat.begin, FolderStore.writing = _begin_and_strike, _write_and_strike
