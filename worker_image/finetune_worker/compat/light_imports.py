"""Imports transformers and PEFT in half the time, for a process that looks at a model and never trains it."""

import atexit
import gc
import importlib.metadata
import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from finetune_worker.compat.patching import replace

# The libraries import these whenever they are installed.
_UNUSED = ("kernels", "scipy", "sklearn")
_DYNAMO = "torch._dynamo"
_INDEXING = f"{_DYNAMO}._trace_wrapped_higher_order_op"


@contextmanager
def importing_lightly() -> Iterator[None]:
    """Inside, the libraries leave out what only training needs. A process that has torch already is left as it is.

    Afterwards this process cannot shard or compile a model.
    """
    if "torch" in sys.modules:
        yield
        return
    # Imports leave little garbage, and looking for it, also at the exit, would add a third to them.
    gc.disable()
    atexit.register(gc.freeze)
    modules: dict[str, Any] = sys.modules
    hidden = [name for name in _UNUSED if name not in modules]
    modules |= dict.fromkeys(hidden)
    try:
        _hide_torch_distributed()
        _defer_dynamo()
        _import_transformers()
        _hide_pandas_from_pyarrow()
        yield
    finally:
        for name in hidden:
            modules.pop(name, None)
        gc.freeze()
        gc.enable()


def _hide_pandas_from_pyarrow() -> None:
    """pyarrow imports pandas, if it can, when it makes its first array, and never tries again."""

    class Refusal:
        def find_spec(self, name: str, *_: object) -> None:
            if name == "pandas":
                raise ModuleNotFoundError(name)

    sys.meta_path.insert(0, refusal := cast(Any, Refusal()))
    try:
        importlib.import_module("pyarrow").array([0])
    finally:
        sys.meta_path.remove(refusal)


def _hide_torch_distributed() -> None:
    """As with a build of torch that has none, the libraries then import neither FSDP nor DTensor, nor their sympy."""
    import torch

    replace(torch.distributed, "is_available", lambda: False)


def _import_transformers() -> None:
    """transformers lists its classes by splitting all its models' files into lines, and does that twice."""
    if "transformers" in sys.modules:
        return
    # The package's own code starts the first listing, so it runs only after its helpers have been patched.
    spec = importlib.util.find_spec("transformers")
    assert spec
    assert spec.loader
    sys.modules[spec.name] = package = importlib.util.module_from_spec(spec)
    vars(package)["__version__"] = importlib.metadata.version(spec.name)
    helpers = importlib.import_module("transformers.utils.import_utils")
    fetch, define, models = helpers.fetch__all__, helpers.define_import_structure, Path(package.__path__[0], "models")

    def fetch_from_the_end(source: str) -> Any:
        return fetch(source[source.rfind("\n__all__") + 1 :])

    def define_once(path: str, prefix: str | None = None) -> Any:
        # The listing is cached by its path, which the second call spells otherwise.
        return define(models if Path(path) == models / "__init__.py" else path, prefix)

    replace(helpers, "fetch__all__", fetch_from_the_end)
    replace(helpers, "define_import_structure", define_once)
    spec.loader.exec_module(package)


def _defer_dynamo() -> None:
    """torch's compiler is imported only to mark functions. A stand-in takes those marks, and loads it for all else."""

    def unchanged(function: Any = None, *_: object, **__: object) -> Any:
        return function or unchanged

    def loader_of(name: str) -> Callable[[str], Any]:
        def load(attribute: str) -> Any:
            # inspect asks every module for its file, and the import system asks for a package's path.
            if attribute.startswith("__") and (name, attribute) != (_DYNAMO, "__path__"):
                raise AttributeError(attribute)
            for each in stand_ins:
                if sys.modules.get(each.__name__) is each:
                    del sys.modules[each.__name__]
                    vars(torch).pop("_dynamo", None)
            return getattr(importlib.import_module(name), attribute)

        return load

    import torch

    if _DYNAMO in sys.modules:
        return
    stand_ins = dynamo, indexing = ModuleType(_DYNAMO), ModuleType(_INDEXING)
    for each in stand_ins:
        vars(each)["__getattr__"] = loader_of(each.__name__)
        sys.modules[each.__name__] = each
    marks = ("allow_in_graph", "assume_constant_result", "disable", "disallow_in_graph")
    vars(dynamo).update(dict.fromkeys(marks, unchanged))
    vars(indexing)["TransformGetItemToIndex"] = lambda: loader_of(_INDEXING)("TransformGetItemToIndex")()
    vars(torch)["_dynamo"] = dynamo
