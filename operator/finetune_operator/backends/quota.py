"""Tells a ResourceQuota that is in use from one that is too small for a job even when it is empty."""

import re
from contextlib import suppress
from decimal import Decimal

from kubernetes.utils import parse_quantity

from finetune_operator.manifests import ROLE_LABEL, Manifest

_QUOTA_REFUSAL = re.compile(r"exceeded quota: (\S+), requested: (\S+), used: \S+, limited: (\S+)")


def never_fits_quota(refusal: str, pods: int, other: Manifest | None = None, others: int = 0) -> str | None:
    """Reads a quota's refusal of one pod, and returns a message if that many pods exceed even the empty quota.

    The job may also need some pods of its other role, which are like `other`.
    """
    if not (found := _QUOTA_REFUSAL.search(refusal)):
        return None
    requested, limited = (dict(pair.partition("=")[::2] for pair in found[part].split(",")) for part in (2, 3))
    for resource, each in requested.items():
        rest = others * _charged(other, resource) if other else 0
        if resource in limited and parse_quantity(each) * pods + rest > parse_quantity(limited[resource]):
            more = f", and {rest:f} more for its {_role_of(other)}" if other and rest else ""
            return (
                f"The job can never fit the quota {found[1]}: it needs {pods} times {each} of {resource}{more}, and "
                f"the whole quota is {limited[resource]}. Ask for less, or have the quota raised."
            )
    return None


def _role_of(pod: Manifest) -> str:
    return "rollout pods" if ROLE_LABEL in pod["metadata"]["labels"] else "workers"


def _charged(pod: Manifest, resource: str) -> Decimal:
    """Returns the least that a quota counts for the pod. Admission may add defaults to it."""
    if resource in ("pods", "count/pods"):
        return Decimal(1)
    name, total = resource.removeprefix("requests.").removeprefix("limits."), Decimal(0)
    for container in pod["spec"]["containers"]:
        # A malformed pod is reported when it is refused itself.
        with suppress(LookupError, TypeError, ValueError, AttributeError):
            limits, requests = (container["resources"].get(kind, {}) for kind in ("limits", "requests"))
            total += parse_quantity((limits if resource.startswith("limits.") else limits | requests)[name])
    return total
