"""Enters new namespaces, gives up the caller's identity and starts a module as the jail's first process.

Arguments: the folders to lend, as a JSON object by their paths in the jail, then the module and its arguments.
"""

import json
import os
import platform
import sys
from pathlib import Path
from typing import NoReturn

from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.jail import filesystem, layout, syscalls
from tests.support.cluster.processes import die_with_parent


def main(folders: str, module: str, *arguments: str) -> NoReturn:
    os.umask(0o022)
    syscalls.unshare(
        syscalls.CLONE_NEWUSER
        | syscalls.CLONE_NEWNS
        | syscalls.CLONE_NEWNET
        | syscalls.CLONE_NEWPID
        | syscalls.CLONE_NEWCGROUP
        | syscalls.CLONE_NEWUTS
        | syscalls.CLONE_NEWIPC
    )
    sources = filesystem.open_sources({Path(inside): Path(outside) for inside, outside in json.loads(folders).items()})
    _become_the_jails_root()
    if first_process := os.fork():  # Only a child is in the new pid namespace.
        sys.exit(os.waitstatus_to_exitcode(os.waitpid(first_process, 0)[1]))
    die_with_parent()
    filesystem.enter_new_root(sources)
    os.execve(layout.PYTHON, [layout.PYTHON, "-m", module, *arguments], _environment())


def _become_the_jails_root() -> None:
    print("{}", flush=True)  # Only a process outside the namespace can map its ids: ask, and wait.
    sys.stdin.readline()
    os.setgroups([])
    os.setresgid(0, 0, 0)
    os.setresuid(0, 0, 0)
    die_with_parent()  # Last, because a change of user cancels it.


def _environment() -> dict[str, str]:
    programs = ("usr/bin", "usr/sbin", "bin", "sbin")
    libraries = [f"{folder}/{platform.machine()}-linux-gnu" for folder in ("usr/lib", "lib")]
    return {
        "PATH": ":".join(str(root / folder) for root in (layout.RUNTIME_TOOLS, Path("/")) for folder in programs),
        "LD_LIBRARY_PATH": ":".join(
            [f"{layout.PYTHON_PREFIX}/lib", *(f"{layout.RUNTIME_TOOLS}/{folder}" for folder in libraries)]
        ),
        "PYTHONPATH": str(layout.SOURCE),
        "HOME": "/tmp",
    }


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except (OSError, ClusterUnavailableError) as error:
        sys.exit(str(error))
