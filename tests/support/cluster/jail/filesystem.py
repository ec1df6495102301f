"""Builds the jail's root: memory, with a few of the machine's folders read-only at fixed paths."""

import os
import sys
import sysconfig
import uuid
from pathlib import Path

from tests.support.cluster import checkout
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.jail import layout, syscalls
from tests.support.cluster.jail.syscalls import MS_BIND, MS_PRIVATE, MS_RDONLY, MS_REC, mount

_DEVICES = ("full", "null", "random", "tty", "urandom", "zero")
_PYTHON_NAME = f"python{sys.version_info.major}.{sys.version_info.minor}"
# Any folder will do, since the mount on it is seen by nobody else and the sources are already open.
_NEW_ROOT = Path("/tmp")


def open_sources(lent: dict[Path, Path]) -> dict[Path, int]:
    """Open what the jail borrows, by its path in the jail, while the caller's right to enter the parents lasts."""
    folders = {
        **lent,
        layout.PYTHON_PREFIX: Path(sys.base_prefix),
        layout.SITE_PACKAGES: Path(sysconfig.get_path("purelib")),
        **{layout.SOURCE / name: checkout.ROOT / name for name in (*checkout.PACKAGE_FOLDERS, "tests")},
        **{layout.SYSTEM / name: Path("/", name) for name in layout.SYSTEM_FOLDERS if Path("/", name).exists()},
    }
    for folder in folders.values():
        if folder.stat().st_mode & 0o005 != 0o005:
            raise ClusterUnavailableError(f"the jail's user cannot read {folder}; run `chmod -R o+rX` on it")
    devices = {Path("/dev", name): Path("/dev", name) for name in _DEVICES}
    return {target: os.open(source, os.O_PATH) for target, source in (folders | devices).items()}


def enter_new_root(sources: dict[Path, int]) -> None:
    mount("none", Path("/"), flags=MS_REC | MS_PRIVATE)
    mount("tmpfs", _NEW_ROOT, "tmpfs", options="mode=755")
    for target, descriptor in sources.items():
        _bind_read_only(Path(f"/proc/self/fd/{descriptor}"), _staged(target))
    for folder in ("/proc", "/sys", "/etc", "/run", "/tmp", "/var/lib", "/var/log", layout.STATE):
        _staged(Path(folder)).mkdir(parents=True)
    # The kernel allows these two only while the machine's own are still in view.
    mount("proc", _NEW_ROOT / "proc", "proc")
    mount("sysfs", _NEW_ROOT / "sys", "sysfs")
    syscalls.switch_root(_NEW_ROOT)
    for name in layout.SYSTEM_FOLDERS:
        Path("/", name).symlink_to(layout.SYSTEM / name)
    Path("/var/run").symlink_to("/run")
    Path("/etc/passwd").write_text("root:x:0:0::/tmp:/bin/sh\n")
    Path("/etc/hosts").write_text("127.0.0.1 localhost\n")
    Path("/etc/machine-id").write_text(uuid.uuid4().hex)
    _create_venv()


def mount_read_only_cgroups() -> None:
    """A kubelet insists on reading cgroups, and has no business changing the machine's."""
    root = Path("/sys/fs/cgroup")
    memberships = Path("/proc/self/cgroup").read_text().splitlines()
    version_1 = [names for line in memberships if (names := line.split(":")[1]) and not names.startswith("name=")]
    if not version_1:
        mount("cgroup2", root, "cgroup2", MS_RDONLY)
        return
    mount("tmpfs", root, "tmpfs")
    for controllers in version_1:
        (root / controllers).mkdir()
        mount("cgroup", root / controllers, "cgroup", MS_RDONLY, controllers)


def _staged(path: Path) -> Path:
    return _NEW_ROOT / path.relative_to("/")


def _bind_read_only(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        target.mkdir()
    else:
        target.touch()
    mount(str(source), target, flags=MS_BIND | MS_REC)
    if target.is_dir():  # Devices are written to.
        syscalls.make_read_only(target)


def _create_venv() -> None:
    """The tests' own environment again, with paths that no volume of a pod can hide, as one at /tmp might."""
    site_packages = layout.VENV / "lib" / _PYTHON_NAME / "site-packages"
    site_packages.mkdir(parents=True)
    layout.PYTHON.parent.mkdir()
    layout.PYTHON.symlink_to(layout.PYTHON_PREFIX / "bin" / _PYTHON_NAME)
    (layout.VENV / "pyvenv.cfg").write_text(
        f"home = {layout.PYTHON_PREFIX}/bin\ninclude-system-site-packages = false\n"
    )
    lines = [str(layout.SOURCE / name) for name in checkout.PACKAGE_FOLDERS]
    lines.append(f"import site; site.addsitedir('{layout.SITE_PACKAGES}')")
    (site_packages / "borrowed.pth").write_text("\n".join(lines) + "\n")
