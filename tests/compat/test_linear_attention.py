"""transformers finds fla's kernels by itself, and the fork server does not, since importing them initialises CUDA."""

import os
import subprocess
import sys

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.matrix]

SCRIPT = """if True:
    import sys

    import finetune_worker.trainer.preload
    assert "fla" not in sys.modules

    import torch
    from finetune_worker.compat.hub_kernels import forbid_hub_kernels

    forbid_hub_kernels()
    from transformers.models.qwen3_5 import modeling_qwen3_5 as family
    assert "fla.ops.gated_delta_rule" in sys.modules

    states, gates = torch.ones(1, 3, 1, 4), torch.ones(1, 3, 1)
    assert family.torch_chunk_gated_delta_rule(states, states, states, -gates, gates)[0].shape == states.shape
"""


def test_only_a_model_imports_the_kernels_and_a_cpu_does_not_call_them(tmp_path):
    (operators := tmp_path / "fla" / "ops").mkdir(parents=True)
    (operators / "gated_delta_rule.py").write_text("def chunk_gated_delta_rule(*_): raise SystemExit('needs a GPU')")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run([sys.executable, "-c", SCRIPT], env=os.environ | {"PYTHONPATH": path}, check=True)
