"""What Linux offers a process beyond the standard library. The process of the user's functions imports it too."""

import ctypes
import math
import os
import signal
from contextlib import suppress
from pathlib import Path


def die_with_parent(by: signal.Signals = signal.SIGKILL) -> None:
    """Has the kernel send this process a signal when its parent goes, even by SIGKILL."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, by)


def name_process(name: str) -> None:
    """Forked processes all share one command line, so this is how `ps` tells them apart."""
    Path("/proc/self/comm").write_text(name)


def usable_cores() -> int:
    # `finetune check` may run on a laptop that has no affinity.
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    # A container sees all the node's cores, and is throttled if it runs more threads than its quota.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores
