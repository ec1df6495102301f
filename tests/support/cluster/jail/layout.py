"""Paths, names and addresses inside the jail. None of them exists outside it."""

from dataclasses import dataclass
from pathlib import Path

KUBERNETES_TOOLS = Path("/opt/kubernetes")
RUNTIME_TOOLS = Path("/opt/runtime")
# Archives of images that were built from the Dockerfiles. Most jails have none, and use stand-ins.
BUILT_IMAGES = Path("/opt/images")
STATE = Path("/state")
IMAGES = STATE / "images"
VOLUMES = STATE / "volumes"
KUBECONFIG = STATE / "kubeconfig"

# The machine's programs, its Python and this checkout: read-only, in the jail and in the stand-ins' containers.
BORROWED = Path("/opt/borrowed")
SYSTEM = BORROWED / "system"
SYSTEM_FOLDERS = ("bin", "lib", "lib64", "sbin", "usr")
PYTHON_PREFIX = BORROWED / "python"
SITE_PACKAGES = BORROWED / "site-packages"
SOURCE = BORROWED / "source"
VENV = BORROWED / "venv"
PYTHON = VENV / "bin/python"

OPERATOR_IMAGE = "localhost/finetune-operator:stand-in"
WORKER_IMAGE = "localhost/finetune-worker:stand-in"
PAUSE_IMAGE = "localhost/pause:stand-in"
STORAGE_CLASS = "shared"
# Its volumes are filesystems of their own, small enough to fill.
SMALL_STORAGE_CLASS = "small"

GATEWAY = "10.200.0.1"
# With no kube-proxy, the API server itself listens at the address of the `kubernetes` Service.
API_ADDRESS = "10.96.0.1"
API_PORT = 443


@dataclass(frozen=True)
class NodeLayout:
    name: str  # Also that of its link to the jail's bridge.
    address: str
    pod_network: str


NODES = {f"node-{n}": NodeLayout(f"node-{n}", f"10.200.0.1{n}", f"10.201.{n}.0/24") for n in (1, 2)}
