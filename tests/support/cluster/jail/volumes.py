"""The jail's storage classes: a stock of volumes in folders that both nodes see."""

import json
from typing import Any

from tests.support.cluster.client import Cluster
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.syscalls import mount

# Each serves one claim. There is no provisioner, and an unused volume costs nothing.
_STOCK = {layout.STORAGE_CLASS: 100, layout.SMALL_STORAGE_CLASS: 4}


def offer_volumes(cluster: Cluster) -> None:
    """Call before the nodes start, since each takes a copy of the mounts."""
    volumes = [_make_volume(f"{kind}-{number}", kind) for kind, count in _STOCK.items() for number in range(count)]
    listed = {"apiVersion": "v1", "kind": "List", "items": volumes}
    cluster.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(listed))


def _make_volume(name: str, storage_class: str) -> dict[str, Any]:
    folder = layout.VOLUMES / name
    folder.mkdir(parents=True)
    if storage_class == layout.SMALL_STORAGE_CLASS:
        mount("tmpfs", folder, "tmpfs", options="size=64m")
    folder.chmod(0o777)  # The kubelet applies no fsGroup to a hostPath volume.
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "storageClassName": storage_class,
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "100Gi"},
            "hostPath": {"path": str(folder), "type": "Directory"},
        },
    }
