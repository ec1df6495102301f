"""Tells glibc what to do with the tensors that a pass on the CPU frees."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALLEST_BYTES, _LARGEST_BYTES, _NEVER = 2**17, 2**25, 2**31 - 1


def tune(lean: bool) -> None:
    """A `lean` process hands each large block back to the system. Any other keeps them for the next pass.

    Fresh pages cost a fault each. But layers that are gathered and released again and again would leave glibc holding
    about one copy of the model.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, _SMALLEST_BYTES if lean else _LARGEST_BYTES)
        if not lean:
            mallopt(_M_TRIM_THRESHOLD, _NEVER)
