import subprocess
import sys

import pytest


@pytest.mark.slow
def test_ranks_inherit_a_collector_that_runs_and_leaves_the_imports_alone():
    script = "import finetune_worker.warm, gc; print(gc.isenabled(), gc.get_freeze_count() > len(gc.get_objects()))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["True", "True"]
