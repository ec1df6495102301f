"""Streams and events. All work is finished when its call returns, so they have nothing to order."""

import functools
import threading
import time
from contextlib import contextmanager

import torch

from tests.support.simulated_cuda import downloads
from tests.support.simulated_cuda.runtime import resolve


class _Current(threading.local):
    stream = None


_current = _Current()


@contextmanager
def _using(stream):
    before, _current.stream = _current.stream, stream or _current.stream
    try:
        yield
    finally:
        _current.stream = before


def install():
    main_stream = functools.cache(Stream)
    torch.cuda.Stream, torch.cuda.Event = Stream, Event
    torch.cuda.default_stream = lambda device=None: main_stream(_gpu(device))
    torch.cuda.current_stream = lambda device=None: _current.stream or main_stream(_gpu(device))
    torch.cuda.stream = _using
    torch.cuda.set_stream = lambda stream: None
    torch.cuda.is_current_stream_capturing = lambda: False


def _gpu(device):
    return resolve("cuda" if device is None else device)


class Stream(torch.Stream):
    """`record_stream` takes nothing but torch's own class."""

    cuda_stream, device = 0, None

    def __new__(cls, device=None, priority=0):
        return super().__new__(cls, device="cpu")

    def __init__(self, device=None, priority=0):
        self.device, self.priority = _gpu(device), priority

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def synchronize(self):
        downloads.finish()

    def query(self):
        self.synchronize()
        return True


class Event:
    def __init__(self, enable_timing=False, blocking=False, interprocess=False):
        self._has_timing, self._seconds = enable_timing, None

    def record(self, stream=None):
        self._seconds = time.perf_counter()

    def elapsed_time(self, end):
        """In milliseconds."""
        if not all(event._has_timing and event._seconds for event in (self, end)):
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        return (end._seconds - self._seconds) * 1000

    def wait(self, stream=None):
        pass

    def synchronize(self):
        downloads.finish()

    def query(self):
        self.synchronize()
        return True
