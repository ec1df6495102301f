"""The guest's first process: starts an NFS 4.2 server on the guest's loopback, and runs pytest. Argument: the file."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

from tests.services.nfs.machine import EXIT_CODE, REPORT
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.syscalls import mount
from tests.support.cluster.processes import run

EXPORTS = Path("/srv")
_NFSD = Path("/proc/fs/nfsd")
_POWER_OFF = 0x4321FEDC


def _prepare_the_system():
    mount("proc", Path("/proc"), "proc")
    mount("sysfs", Path("/sys"), "sysfs")
    for folder in ("/dev/shm", "/tmp", "/run", "/var/lib/nfs", EXPORTS):
        Path(folder).mkdir(exist_ok=True)
        mount("tmpfs", Path(folder), "tmpfs")
    run("ip", "link", "set", "lo", "up")
    Path("/run/lib").symlink_to(layout.RUNTIME_TOOLS / "usr/lib/uml")
    # The package's modprobe is a link to /bin/kmod, where nothing is installed.
    run("modprobe", "--dirname=/run", "--all", "nfsd", "nfsv4", executable="kmod")


def _start_the_server():
    mount("nfsd", _NFSD, "nfsd")
    Path("/var/lib/nfs/etab").touch()
    run("exportfs", "-i", "-o", "ro,fsid=root,no_subtree_check", f"127.0.0.1:{EXPORTS}")
    # The kernel asks this daemon what is exported. In the foreground, it complains to the console.
    subprocess.Popen(["rpc.mountd", "--foreground", "--no-nfs-version=3"])
    (_NFSD / "versions").write_text("-3 +4 +4.2\n")
    # A new server waits for the clients of an earlier one, by default for 90 seconds. This is the least.
    (_NFSD / "nfsv4gracetime").write_text("10\n")
    (_NFSD / "portlist").write_text("tcp 2049\n")
    (_NFSD / "threads").write_text("4\n")


def _run_pytest(file):
    plugins = (
        "--noconftest",
        "--disable-plugin-autoload",
        "-p",
        "no:cacheprovider",
        "-p",
        "tests.services.nfs.exports",
    )
    environment = os.environ | {"HOME": "/tmp", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "COLUMNS": "120"}
    with REPORT.open("wb") as report:
        command = [
            layout.PYTHON,
            "-m",
            "pytest",
            *plugins,
            "--verbose",
            "--disable-warnings",
            "-o",
            "faulthandler_timeout=400",
            "--durations=3",
            file,
        ]
        code = subprocess.call(command, cwd="/tmp", env=environment, stdout=report, stderr=report)
    EXIT_CODE.write_text(str(code))


if __name__ == "__main__":
    if os.getpid() != 1 or not layout.BORROWED.exists():
        sys.exit("This program runs only as the first process of the kernel that `machine` boots.")
    _prepare_the_system()
    _start_the_server()
    _run_pytest(sys.argv[1])
    os.sync()
    ctypes.CDLL(None).reboot(_POWER_OFF)
