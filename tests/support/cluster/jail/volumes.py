"""The jail's storage class: a stock of volumes in folders that both nodes see."""

import json
from typing import Any

from tests.support.cluster.client import Cluster
from tests.support.cluster.jail import layout

_STOCK = 100  # Each serves one claim. There is no provisioner, and an unused volume costs nothing.


def offer_volumes(cluster: Cluster) -> None:
    names = [f"volume-{number}" for number in range(_STOCK)]
    for name in names:
        (layout.VOLUMES / name).mkdir(parents=True)
        (layout.VOLUMES / name).chmod(0o777)  # The kubelet applies no fsGroup to a hostPath volume.
    volumes = {"apiVersion": "v1", "kind": "List", "items": [_volume(name) for name in names]}
    cluster.kubectl("create", "--validate=false", "--filename=-", input=json.dumps(volumes))


def _volume(name: str) -> dict[str, Any]:
    return {
        "apiVersion": "v1",
        "kind": "PersistentVolume",
        "metadata": {"name": name},
        "spec": {
            "storageClassName": layout.STORAGE_CLASS,
            "accessModes": ["ReadWriteMany"],
            "capacity": {"storage": "100Gi"},
            "hostPath": {"path": str(layout.VOLUMES / name), "type": "Directory"},
        },
    }
