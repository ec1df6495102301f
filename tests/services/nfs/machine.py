"""Boots a User-Mode Linux kernel whose root is the jail's. As a program, this is the jail's first process."""

import json
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

from tests.support.cluster import debian_packages, install
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.identity import refuse_to_run_outside_the_jail
from tests.support.cluster.jail.program import JailedProgram

PACKAGES = ("user-mode-linux", "nfs-kernel-server", "kmod", "iproute2")
# The guest makes the report once its server runs, and writes the exit code when pytest has ended.
REPORT, EXIT_CODE = layout.STATE / "report", layout.STATE / "exit-code"
_CONSOLE = layout.STATE / "console"


def run_pytest(file, log):
    """Runs the tests of a file in this package inside the guest, and returns pytest's exit code and output."""
    tools = install.install_once("nfs", PACKAGES, debian_packages.unpack)
    with closing(JailedProgram(__name__, {layout.RUNTIME_TOOLS: tools}, [], log)) as jail:
        reply = jail.request({"file": file})
    return reply["code"], reply["output"]


def _boot(file):
    kernel = ("mem=3G", "rootfstype=hostfs", "rw", "con=null", "con0=null,fd:1", "quiet")
    # The kernel hands the settings that it does not know to its first process, as variables.
    variables = [f"{name}={os.environ[name]}" for name in ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")]
    first_process = (f"init={layout.PYTHON}", "--", "-m", "tests.services.nfs.guest", Path(__file__).with_name(file))
    with _CONSOLE.open("wb") as console:
        subprocess.run(
            ["linux.uml", *kernel, *variables, *first_process],
            env=os.environ | {"TMPDIR": "/tmp"},
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=console,
            start_new_session=True,  # When it halts, it signals its whole process group.
            check=False,
        )
    if not REPORT.exists():
        raise ClusterUnavailableError(f"User-Mode Linux did not start its NFS server:\n{_console()}")
    code = int(EXIT_CODE.read_text()) if EXIT_CODE.exists() else None
    return {"code": code, "output": f"{REPORT.read_text()}\n--- The kernel's console\n{_console()}"}


def _console():
    """Without the kernel's own stack, which follows whatever has ended its first process."""
    return _CONSOLE.read_text(errors="replace").partition("Stack:")[0]


if __name__ == "__main__":
    refuse_to_run_outside_the_jail()
    print("{}", flush=True)
    try:
        print(json.dumps(_boot(json.loads(input())["file"])), flush=True)
    except ClusterUnavailableError as error:
        sys.exit(str(error))
