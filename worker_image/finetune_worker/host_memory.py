"""Keeps a sharded engine's resident memory on the CPU close to what it is really using."""

import ctypes

import torch

_M_MMAP_THRESHOLD = -3
_LARGE_BYTES = 2**17


def return_freed_blocks(device: torch.device) -> None:
    """From now on a large block goes back to the system when it is freed.

    Left alone, glibc keeps blocks of up to 32 MB for reuse, and layers that are gathered and released again and again
    leave it holding about one copy of the model.
    """
    if device.type == "cpu" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, _LARGE_BYTES)
