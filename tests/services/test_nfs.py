"""The run folder on a real NFS 4.2 server. The tests themselves are in nfs/, and run inside the server's kernel."""

import pytest

from tests.services.availability import needing
from tests.services.nfs.machine import run_pytest

pytestmark = [pytest.mark.matrix, pytest.mark.slow]


@pytest.mark.parametrize("file", ["on_nfs_stores.py", "on_nfs_run.py"])
def test_the_tests_pass_on_nfs(file, tmp_path):
    with needing("NFS"):
        code, output = run_pytest(file, tmp_path / "jail.log")
    print(output)
    assert code == 0
