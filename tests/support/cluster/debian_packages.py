"""Unpacks Debian packages into a folder, without root and without changing the system."""

import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.processes import run

# The system's sources and its record of what is installed are read. Its hooks, which write elsewhere, are dropped.
_APT_CONFIG = """
Dir::State::Lists "{state}/lists";
Dir::State::extended_states "{state}/extended_states";
Dir::Cache "{state}";
Dir::Log "{state}";
Debug::NoLocking "true";
#clear APT::Update;
#clear DPkg::Pre-Invoke;
#clear DPkg::Post-Invoke;
"""


def unpack(packages: Sequence[str], root: Path) -> None:
    """Unpack the packages, and those of their dependencies that the system lacks."""
    if not (shutil.which("apt-get") and shutil.which("dpkg")):
        raise ClusterUnavailableError("the container runtime comes from Debian's packages, and there is no apt-get")
    with tempfile.TemporaryDirectory() as temporary:
        state = Path(temporary)
        (state / "lists/partial").mkdir(parents=True)
        (state / "archives/partial").mkdir(parents=True)
        (state / "apt.conf").write_text(_APT_CONFIG.format(state=state))
        apt_get = ("apt-get", "--config-file", str(state / "apt.conf"), "--quiet", "--yes")
        run(*apt_get, "update")
        run(*apt_get, "install", "--download-only", "--reinstall", "--no-install-recommends", *packages)
        for archive in sorted(state.glob("archives/*.deb")):
            run("dpkg", "-x", archive, root, umask=0o022)
