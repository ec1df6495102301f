"""Applies the other objects in a job's file, such as its claim, as `kubectl apply --server-side` would."""

from typing import Any

from finetune_client.cluster.api import KubeApi
from finetune_client.errors import JobFileError


def apply_companion(api: KubeApi, document: Any, namespace: str, source: str) -> str:
    """Returns the object's kind and name."""
    try:
        version, kind, metadata = document["apiVersion"], document["kind"], document["metadata"]
        name, group = metadata["name"], f"/apis/{version}" if "/" in version else f"/api/{version}"
    except (LookupError, TypeError):
        raise JobFileError(f"{source} has a document with no apiVersion, kind or metadata.name: remove it.") from None
    resources = (api.find(group) or {}).get("resources", ())
    if not (resource := next((each for each in resources if each["kind"] == kind and "/" not in each["name"]), None)):
        raise JobFileError(f"{source} has a {kind} of {version}, which this cluster does not know: remove it.")
    scope = f"/namespaces/{metadata.get('namespace') or namespace}" if resource["namespaced"] else ""
    path = f"{group}{scope}/{resource['name']}/{name}"
    # A tenant may read the namespace that it works in, but not write to it.
    if not (kind == "Namespace" and api.find(path)):
        api.call("APPLY", path, document, fieldManager="finetune", force="true")
    return f"{kind} {name}"
