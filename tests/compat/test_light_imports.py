"""`finetune check` leaves out what the libraries import only for training, and gives the same result without it."""

import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from finetune_client.cli.main import app
from tests.support.cases import in_matrix
from tests.support.jobs import manifest
from tests.support.models import DELTA_NET, EXPERTS

pytestmark = pytest.mark.slow

ON_GPUS = {"workers": {"resources": {"limits": {"nvidia.com/gpu": 1}}}}
HEAVY = ["pandas", "sympy", "torch._dynamo.config", "torch.distributed.fsdp", "torch.distributed.tensor"]
CHECK = f"""
import atexit, sys
atexit.register(lambda: print([name for name in {HEAVY} if name in sys.modules], file=sys.stderr))
from finetune_client.cli.main import app
app()
"""
LISTING = """
import hashlib, transformers, transformers.models as models
print([hashlib.md5(str(sorted(each._class_to_module.items())).encode()).hexdigest() for each in (transformers, models)])
"""


def python(program, *arguments):
    result = subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.parametrize(
    ("family", "config", "spec"),
    [
        ("llama", {}, {"lora": {}}),
        in_matrix("llama", {}, {"lora": {}, **ON_GPUS}, id="gpus"),
        in_matrix("qwen3_moe", EXPERTS, {"lora": {}, **ON_GPUS}, id="experts"),
        in_matrix("qwen3_next", DELTA_NET | EXPERTS, ON_GPUS, id="delta-net"),
        in_matrix("gemma2", {}, {"lora": {"alsoTrain": ["lm_head"]}, **ON_GPUS}, id="soft-caps"),
        in_matrix("gpt2", {"head_dim": None}, {"lora": {}}, id="gpt2"),
    ],
)
def test_check_gives_what_it_gives_with_the_usual_imports(tmp_path, tiny_model, chat_file, family, config, spec):
    job = manifest(
        model={"path": str(tiny_model(family, **config))}, data={"train": [{"path": str(chat_file)}]}, **spec
    )
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    arguments = ["check", str(tmp_path / "job.yaml"), "-o", "json"]
    light = python(CHECK, *arguments)
    # This process has torch already, so it imports as usual.
    assert json.loads(light.stdout) == json.loads(CliRunner().invoke(app, arguments).stdout)
    assert "memoryPerRankBytes" in light.stdout
    # A plan for GPUs traces the model, for which torch does need some of them.
    assert "workers" in spec or light.stderr.splitlines()[-1] == "[]"


@pytest.mark.matrix
def test_transformers_lists_the_same_classes():
    light = "from finetune_worker.compat.light_imports import importing_lightly\nwith importing_lightly(): pass\n"
    assert python(light + LISTING).stdout == python(LISTING).stdout


@pytest.mark.matrix
def test_the_libraries_still_import_all_that_unless_they_are_kept_from_it():
    usual = f"import sys, peft, pyarrow; pyarrow.array([0]); print([name for name in {HEAVY} if name in sys.modules])"
    assert python(usual).stdout.strip() == str(HEAVY)
