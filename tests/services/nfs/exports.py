"""The guest's pytest plugin: exports, each mounted twice as two nodes would."""

from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest

from tests.services.nfs.guest import EXPORTS
from tests.support.cluster.jail.syscalls import mount
from tests.support.cluster.processes import run

_CLIENT_NAME = Path("/sys/module/nfs/parameters/nfs4_unique_id")
_numbers = count(1)


@dataclass(frozen=True)
class Export:
    on_server: Path
    here: Path
    there: Path


def _export(options):
    number = next(_numbers)
    export = Export(EXPORTS / str(number), Path(f"/run/here-{number}"), Path(f"/run/there-{number}"))
    export.on_server.mkdir()
    mount("tmpfs", export.on_server, "tmpfs", options="mode=755")
    run("exportfs", "-i", "-o", f"rw,no_subtree_check,fsid={number},{options}", f"127.0.0.1:{export.on_server}")
    for folder, address in ((export.here, "127.0.0.1"), (export.there, "127.0.0.2")):
        folder.mkdir()
        # Under one name and address the mounts would be one client, whose delegations the server never has to recall.
        _CLIENT_NAME.write_text(address)
        mount(f"{address}:/{number}", folder, "nfs4", options=f"vers=4.2,addr={address},nosharecache")
    return export


@pytest.fixture
def make_export():
    """Takes options of /etc/exports. The folder belongs to root, and has the mode 755."""
    return _export


@pytest.fixture
def export():
    return _export("no_root_squash")
