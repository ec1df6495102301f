"""Only the compat modules patch other libraries or use their private names.

ruff's SLF001 holds most of that. These checks add what it misses: imports, assignments, and `torch._foreach_mul_`.
"""

import ast

import pytest

from tests.support.cluster.checkout import PACKAGE_FOLDERS, ROOT

SOURCES = [path for folder in PACKAGE_FOLDERS for path in sorted((ROOT / folder).rglob("*.py"))]
# Python's documentation lists these, in spite of the underscore or the assignment.
DOCUMENTED = ("os._exit", "os.environ", "sys.modules")


def may_patch(path):
    is_an_engines = "strategies" in path.parts and path.name in ("compat.py", "on_cpu.py")
    return is_an_engines or path.parent.name == "compat"


def is_private(dotted_name):
    return any(part.startswith("_") and not part.endswith("__") for part in dotted_name.split("."))


def imports_of_libraries(tree):
    """Yields the local name and the full name of everything that is imported from outside the project."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                if not (prefix + alias.name).startswith("finetune_"):
                    yield alias.asname or alias.name.partition(".")[0], prefix + alias.name


def violations(source):
    tree = ast.parse(source)
    imports = list(imports_of_libraries(tree))
    libraries = {local for local, _ in imports}
    found = [name for _, name in imports if is_private(name)]
    for node in ast.walk(tree):
        if isinstance(node, ast.Call) and ast.unparse(node.func) in ("setattr", "delattr", "vars") and node.args:
            target, is_written = node.args[0], True
        elif isinstance(node, ast.Attribute | ast.Subscript):
            target, is_written = node, not isinstance(node.ctx, ast.Load)
        else:
            continue
        name = ast.unparse(target).partition("[")[0].partition("(")[0]
        if name.partition(".")[0] in libraries and name not in DOCUMENTED and (is_written or is_private(name)):
            found.append(name)
    return found


def test_no_other_module_patches_a_library_or_uses_its_private_names():
    found = {str(path.relative_to(ROOT)): violations(path.read_text()) for path in SOURCES if not may_patch(path)}
    assert len(found) > 100
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import torch._dynamo",
        "from torch._subclasses import fake_tensor",
        "from transformers.utils import _compile",
        "import torch\ntorch._foreach_mul_([], 2)",
        "import torch\ntorch.cuda.synchronize = print",
        "import linecache\nlinecache.cache['name'] = ()",
        "import torch.distributed as dist\nvars(dist.distributed_c10d).update(timeout=1)",
        "from torch import cuda\nsetattr(cuda, 'synchronize', print)",
    ],
)
def test_each_kind_of_violation_is_found(source):
    assert violations(source)
