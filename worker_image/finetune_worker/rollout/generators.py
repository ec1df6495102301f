"""Seeds Python's and NumPy's global generators for each call, so that a resumed run draws the same numbers."""

import asyncio
import random
import sys
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any
from weakref import WeakSet

_NUMPY = "numpy.random"
_of_call: ContextVar["Generators | None"] = ContextVar("generators", default=None)


class Generators:
    """One call's states of the global generators. Only one call's are in use at a time."""

    in_use: "Generators | None" = None

    def __init__(self, seed: int) -> None:
        self._seed, self._is_over = seed, False
        self._python: Any = None
        self._numpy: Any = None

    def __enter__(self) -> None:
        self._token = _of_call.set(self)
        self.use()

    def __exit__(self, *_: object) -> None:
        _of_call.reset(self._token)
        self._is_over = True

    def use(self) -> None:
        if Generators.in_use is self:
            return
        if Generators.in_use:
            Generators.in_use.put_aside()
        Generators.in_use = self
        if self._python:
            random.setstate(self._python)
        else:
            random.seed(self._seed)
        self.use_for_numpy()

    def use_for_numpy(self) -> None:
        if numpy := _numpy_random():
            if self._numpy:
                numpy.set_state(self._numpy)
            else:
                numpy.seed(self._seed % 2**32)

    def put_aside(self) -> None:
        if not self._is_over:
            numpy = _numpy_random()
            self._python, self._numpy = random.getstate(), numpy and numpy.get_state()


class SeededLoop(asyncio.SelectorEventLoop):
    """Gives each call its own generators back whenever one of its tasks goes on, so that calls can interleave."""

    def __init__(self) -> None:
        super().__init__()
        self._timers_set: WeakSet[asyncio.TimerHandle] = WeakSet()

    @property
    def timers(self) -> list[asyncio.TimerHandle]:
        """The callbacks that are still to be run at some time."""
        return [timer for timer in self._timers_set if not timer.cancelled() and timer.when() > self.time()]

    def call_at(  # type: ignore[override]
        self, when: float, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.TimerHandle:
        self._timers_set.add(timer := super().call_at(when, _run_with_generators, callback, args, context=context))
        return timer

    def call_soon(  # type: ignore[override]
        self, callback: Callable[..., object], *args: Any, context: Context | None = None
    ) -> asyncio.Handle:
        return super().call_soon(_run_with_generators, callback, args, context=context)


def _run_with_generators(callback: Callable[..., object], arguments: tuple[Any, ...]) -> None:
    if generators := _of_call.get():
        generators.use()
    callback(*arguments)


def seed_numpy_on_import() -> None:
    """NumPy's generator exists only once it has been imported, which may be in the middle of a call."""
    if numpy := _numpy_random():
        # Unlike Python's generator, this one is the same in every process of a fork.
        numpy.seed()
    else:
        sys.meta_path.insert(0, _NumpyFinder())


def _numpy_random() -> Any:
    module = sys.modules.get(_NUMPY)
    return module if hasattr(module, "seed") else None


class _NumpyFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != _NUMPY or not (spec := PathFinder.find_spec(name, path)) or not spec.origin:
            return None
        spec.loader = _NumpyLoader(name, spec.origin)
        return spec


class _NumpyLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        if Generators.in_use:
            Generators.in_use.use_for_numpy()
