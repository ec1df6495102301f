"""Which of the machine's user ids the jail's users are. The caller's own is never among them."""

import os
import pwd
import shutil
from pathlib import Path

from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.processes import run

_ID_COUNT = 65536
_FIRST_ID_FOR_ROOT = 1_900_000_000  # Above the ranges that useradd and systemd hand out.


class IdMapping:
    """Root may map any ids; another user has those of /etc/subuid and /etc/subgid, through newuidmap."""

    def __init__(self) -> None:
        self._is_root = os.geteuid() == 0
        if self._is_root:
            self._first_ids = {"uid": _FIRST_ID_FOR_ROOT, "gid": _FIRST_ID_FOR_ROOT}
        elif shutil.which("newuidmap") and shutil.which("newgidmap"):
            self._first_ids = {kind: _first_subordinate_id(Path(f"/etc/sub{kind}")) for kind in ("uid", "gid")}
        else:
            raise ClusterUnavailableError("a user other than root needs newuidmap; install the package uidmap")

    def apply_to(self, pid: int) -> None:
        for kind, first in self._first_ids.items():
            if self._is_root:
                Path(f"/proc/{pid}/{kind}_map").write_text(f"0 {first} {_ID_COUNT}\n")
            else:
                run(f"new{kind}map", str(pid), "0", str(first), str(_ID_COUNT))


def refuse_to_run_outside_the_jail() -> None:
    """A kubelet under the machine's real root would rewrite its cgroups, sysctls and network."""
    inside, outside, count = map(int, Path("/proc/self/uid_map").read_text().split()[:3])
    if (inside, count) != (0, _ID_COUNT) or outside == 0:
        raise SystemExit("This program runs only inside the jail that the `cluster` fixture builds.")


def _first_subordinate_id(table: Path) -> int:
    uid = os.geteuid()
    names = {str(uid)} | {user.pw_name for user in pwd.getpwall() if user.pw_uid == uid}
    for line in table.read_text().splitlines() if table.exists() else []:
        match line.split(":"):
            case [owner, first, count] if owner in names and int(count) >= _ID_COUNT:
                return int(first)
    raise ClusterUnavailableError(f"{table} gives this user no range of {_ID_COUNT} ids; see `man subuid`")
