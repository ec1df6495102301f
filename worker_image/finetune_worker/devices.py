"""Which device, threads and collective backend a rank uses."""

import logging
import math
import os
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path

import torch

from finetune_worker.launch import Launch

log = logging.getLogger(__name__)


def claim_device(launch: Launch) -> tuple[torch.device, str]:
    """Returns this rank's device and the backend for its tensors."""
    index, neighbours = launch.rank if launch.site.single_host else launch.local_rank, launch.ranks_on_host
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _usable_cores() // neighbours))
    if not torch.cuda.is_available():
        return torch.device("cpu"), "gloo"

    gpus = torch.cuda.device_count()
    device = torch.device("cuda", index % gpus)
    torch.cuda.set_device(device)
    if neighbours <= gpus:
        return device, "nccl"
    if index == 0:
        log.warning("%d ranks share %d GPUs, which NCCL refuses, so they use the slower gloo.", neighbours, gpus)
    return device, "gloo"


class SideStream:
    """Lets another thread read a GPU's memory as of the last `mark`, even if its main stream is stuck."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._event: torch.cuda.Event | None = None

    def mark(self) -> None:
        if self._stream is not None:
            self._event = torch.cuda.current_stream().record_event()

    def entered(self) -> AbstractContextManager[object]:
        if self._stream is None:
            return nullcontext()
        # Each thread has a current device of its own.
        torch.cuda.set_device(self._stream.device)
        if self._event is not None:
            self._stream.wait_event(self._event)
        return torch.cuda.stream(self._stream)


def _usable_cores() -> int:
    cores = len(os.sched_getaffinity(0))
    # A container sees all the node's cores, and is throttled if it runs more threads than its quota.
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores
