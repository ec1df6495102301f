"""Reads how many GPUs a worker's container asks for."""

import math
import re
from collections.abc import Mapping
from typing import Any

from finetune_api import WORKER_CONTAINER

# GPU counts are keyed by resource name, and every count is above zero.
Gpus = Mapping[str, int]

_WHOLE = "/gpu"
# Any number of these resources counts as one device. A process can use only one MIG slice and NCCL none, and two
# time slices of a shared GPU may be the same device.
_PART = re.compile(r"nvidia\.com/(mig-.+|gpu\.shared)")
_QUANTITY = re.compile(r"(\+?\d{1,12}(?:\.\d*)?(?:[eE][-+]?\d)?)([mk]?)")
_SCALES = {"m": 1e-3, "": 1, "k": 1e3}


def is_whole_gpu(resource: str) -> bool:
    return resource.endswith(_WHOLE)


def gpus_in(pod: Mapping[str, Any], under: Mapping[str, Any] | None = None, name: str = WORKER_CONTAINER) -> Gpus:
    """Returns the GPUs that the named container of a pod, or of a pod template, asks for.

    A template's resources are merged over those in `under`, as they are when a pod is made.
    """
    resources: Any = under or {}
    containers = _block(pod.get("spec")).get("containers")
    for container in map(_block, containers if isinstance(containers, list) else ()):
        if container.get("name") == name:
            resources = _laid_over(resources, container.get("resources", {}))
    # A request counts too: Kubernetes needs an equal limit beside it, but a LimitRange may add that later.
    asked = {**_block(resources.get("requests")), **_block(resources.get("limits"))}
    counts = {kind: _count(quantity) for kind, quantity in asked.items() if is_whole_gpu(kind) or _PART.fullmatch(kind)}
    return {kind: count for kind, count in counts.items() if count}


def device_count(gpus: Gpus) -> int:
    """Returns how many devices a container with these GPU resources is sure to see."""
    return sum(count for name, count in gpus.items() if is_whole_gpu(name)) or min(1, len(gpus))


def _block(value: object) -> Mapping[str, Any]:
    """Reads anything but a mapping as empty. A malformed pod template is reported when its pod is refused."""
    return value if isinstance(value, Mapping) else {}


def _laid_over(base: object, overlay: object) -> dict[str, Any]:
    if not isinstance(overlay, Mapping):
        return {}
    merged = dict(_block(base))
    for key, value in overlay.items():
        merged[key] = _laid_over(merged.get(key), value) if isinstance(value, Mapping) else value
    return {key: value for key, value in merged.items() if value is not None}


def _count(quantity: object) -> int:
    match = _QUANTITY.fullmatch(str(quantity).strip())
    return math.ceil(round(float(match[1]) * _SCALES[match[2]], 6)) if match else 0
