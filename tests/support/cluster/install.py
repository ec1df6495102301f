"""Installs the cluster's programs into the user's cache, once. Run this module to do so ahead of the tests."""

import fcntl
import hashlib
import os
import platform
import shutil
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from tests.support.cluster import checkout, debian_packages
from tests.support.cluster.errors import ClusterUnavailableError, CommandError
from tests.support.cluster.processes import run

KUBERNETES_PACKAGES = (
    "etcd==3.4.16",
    "kubernetes-server==1.34.3",
    "kubernetes-node==1.34.3",
    "kubernetes-client==1.34.3",
    "kubernetes-helm==4.2.0",
    "openssl=3",
)
RUNTIME_PACKAGES = ("containerd", "runc", "containernetworking-plugins", "iproute2", "busybox-static")


def kubernetes_tools() -> Path:
    """The prefix whose bin/ holds etcd, the Kubernetes programs, helm and openssl."""
    return install_once("kubernetes", KUBERNETES_PACKAGES, _install_from_conda_forge)


def runtime_tools() -> Path:
    """The root of a file tree with containerd, runc, the CNI plugins, ip and busybox."""
    return install_once("runtime", RUNTIME_PACKAGES, debian_packages.unpack)


def conda_tools(name: str, *packages: str) -> Path:
    """The prefix of further programs from conda-forge, for the tests that need them."""
    return install_once(name, packages, _install_from_conda_forge)


def _install_from_conda_forge(packages: Sequence[str], prefix: Path) -> None:
    module = "tests.support.cluster.conda_packages"
    run(sys.executable, "-m", module, prefix, *packages, cwd=checkout.ROOT, umask=0o022)


def install_once(name: str, packages: Sequence[str], install: Callable[[Sequence[str], Path], None]) -> Path:
    """The folder that `install` has filled for these packages, now or in an earlier run."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "finetune-operator"
    cache.mkdir(parents=True, exist_ok=True)
    key = hashlib.sha256(repr((packages, platform.machine(), platform.libc_ver())).encode()).hexdigest()[:12]
    folder = cache / f"{name}-{key}"
    finished = folder / ".finished"
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            shutil.rmtree(folder, ignore_errors=True)  # What an interrupted installation left.
            folder.mkdir()
            folder.chmod(0o755)  # The jail reads it as another user.
            try:
                install(packages, folder)
            except CommandError as error:
                raise ClusterUnavailableError(f"could not install the {name} tools: {error}") from None
            finished.touch()
    return folder


if __name__ == "__main__":
    try:
        print(kubernetes_tools())
        print(runtime_tools())
    except ClusterUnavailableError as error:
        sys.exit(str(error))
