"""Learns which libraries the user's code imports, so that the fork server can import them once for all processes."""

import importlib
import importlib.util
import os
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import Any

import psutil

# pyarrow's allocator has this thread, and takes care of forks itself.
_HARMLESS_THREAD = "jemalloc_bg_thd"


@dataclass(frozen=True)
class OwnCode:
    """Tells the user's modules from libraries."""

    folder: Path | None
    # The packages of the entrypoints, which may have been installed like any library.
    packages: frozenset[str]

    def has(self, name: str) -> bool:
        origin = _origin(getattr(sys.modules.get(name), "__spec__", None))
        return package_of(name) in self.packages or bool(self.folder and origin.startswith(f"{self.folder}/"))


class ImportLog:
    """A finder that finds nothing. It notes each import, with the variables that had been set for it."""

    def __init__(self) -> None:
        self._inherited, self._set_by_loading = dict(os.environ), dict[str, str]()
        # A package that was imported under one call's own variables may have kept their values.
        self._particular: set[str] = set()
        self._noted: dict[str, dict[str, str]] = {}
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> None:
        self._noted[name] = self._set_variables() if name == package_of(name) else {}

    def take(self, own: OwnCode, by_call: bool) -> list[dict[str, Any]]:
        """Returns the libraries' modules that a call, or the loading of a function, has just imported, in order."""
        noted, self._noted = self._noted, {}
        if by_call:
            self._particular.update(name for name, then in noted.items() if then not in ({}, self._set_by_loading))
        else:
            self._set_by_loading = self._set_variables()
        return [
            {"name": name, "variables": variables, "origin": _origin(_spec_of(package_of(name)))}
            for name, variables in noted.items()
            if name in sys.modules and not own.has(name) and package_of(name) not in self._particular
        ]

    def _set_variables(self) -> dict[str, str]:
        return dict(os.environ.items() - self._inherited.items())


def import_libraries(libraries: list[dict[str, Any]], own: OwnCode) -> str | None:
    """Stops at a package whose import leaves something that processes cannot share, and returns its name."""
    descriptors, processes = _descriptors(), set(psutil.pids())
    for library in libraries:
        if (name := library["name"]) in sys.modules:
            continue
        before = set(sys.modules)
        # A process that needs the library meets the same error again, and reports it.
        with suppress(Exception), _variables(library["variables"]):
            # The user's code may have changed sys.path to get another package of this name.
            if _origin(importlib.util.find_spec(package_of(name))) == library["origin"]:
                importlib.import_module(name)
        has_opened = _descriptors() != descriptors or _has_child_besides(processes)
        if has_opened or any(map(own.has, sys.modules.keys() - before)) or not _can_fork():
            return package_of(name)
    return None


def package_of(name: str) -> str:
    return name.partition(".")[0]


def has_initialised_cuda() -> bool:
    is_initialised = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    return bool(is_initialised and is_initialised())


def _spec_of(name: str) -> ModuleSpec | None:
    return getattr(sys.modules.get(name), "__spec__", None)


def _origin(spec: ModuleSpec | None) -> str:
    return (spec.origin or next(iter(spec.submodule_search_locations or ()), "")) if spec else ""


@contextmanager
def _variables(variables: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _descriptors() -> set[str]:
    targets = set()
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            targets.add(str(descriptor.readlink()))
    return targets - {"/dev/null", "/dev/urandom"}


def _has_child_besides(known: set[int]) -> bool:
    for pid in set(psutil.pids()) - known:
        with suppress(psutil.Error):
            if psutil.Process(pid).ppid() == os.getpid():
                return True
    return False


def _can_fork() -> bool:
    if has_initialised_cuda() or threading.active_count() > 1:
        return False
    if _native_threads() > 1:
        # A library that expects forks, as OpenBLAS does, ends its threads before one.
        if not (child := os.fork()):
            os._exit(0)
        os.waitpid(child, 0)
    return _native_threads() == 1


def _native_threads() -> int:
    count = 0
    for task in Path("/proc/self/task").iterdir():
        with suppress(OSError):
            count += (task / "comm").read_text().strip() != _HARMLESS_THREAD
    return count
