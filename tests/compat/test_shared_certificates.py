"""Each of httpx's clients loads the certificates anew, and the patch shares only the default ones."""

import subprocess
import sys

import pytest

SCRIPT = """
import sys
from finetune_worker.compat.shared_certificates import share_certificates
library = __import__(sys.argv[1])
def context(**options):
    return library.AsyncClient(**options)._transport._pool._ssl_context
assert context() is not context()
share_certificates()
assert context() is context() is library.Client()._transport._pool._ssl_context
assert context().check_hostname and not context(verify=False).check_hostname
assert context() not in (context(trust_env=False), library.create_ssl_context())
"""


@pytest.mark.slow
@pytest.mark.parametrize("library", ["httpx2", pytest.param("httpx", marks=pytest.mark.matrix)])
def test_default_clients_share_one_context_only_with_the_patch(library):
    ended = subprocess.run([sys.executable, "-c", SCRIPT, library], capture_output=True, text=True)
    assert (ended.returncode, ended.stderr) == (0, "")
