"""Finds a job's claim, and the pods that hold it."""

from finetune_client.cluster.api import KubeApi, core_path
from finetune_client.errors import FinetuneError, JobFileError
from finetune_operator.manifests import JOB_NAME_LABEL, Manifest

_LISTED = 10


def require_claim(api: KubeApi, namespace: str, name: str) -> Manifest:
    claim = api.find(f"{core_path(namespace, 'persistentvolumeclaims')}/{name}")
    if not claim or "deletionTimestamp" in claim["metadata"]:
        advice = _advice(_claims_in(api, namespace))
        raise FinetuneError(f"There is no claim {name} in the namespace {namespace}: {advice}.")
    return claim


def default_claim(api: KubeApi, namespace: str) -> str:
    """Returns the claim for a job that names no storage, which is the namespace's only one."""
    claims = _claims_in(api, namespace)
    if len(claims) == 1:
        ((name, claim),) = claims.items()
        others = (pod for pod in api.items(core_path(namespace, "pods")) if not _is_ours(pod))
        # A claim that is not for sharing, and that another program has mounted, is that program's.
        if "ReadWriteMany" in claim["spec"]["accessModes"] or not holders_among(list(others), name):
            return name
    raise JobFileError(f"On a cluster a job needs storage, in the namespace {namespace} or in S3: {_advice(claims)}.")


def holders_among(pods: list[Manifest], claim: str | None) -> list[Manifest]:
    alive = (
        pod for pod in pods if pod["status"].get("phase") in ("Pending", "Running") and pod["spec"].get("nodeName")
    )
    return [pod for pod in alive if claim in claims_of(pod).values()]


def claims_of(pod: Manifest) -> dict[str, str]:
    """Returns the names of the pod's claims, by volume."""
    sources = {volume["name"]: volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ())}
    return {name: source["claimName"] for name, source in sources.items() if source}


def _is_ours(pod: Manifest) -> bool:
    return JOB_NAME_LABEL in pod["metadata"].get("labels", ()) or pod["metadata"]["name"].startswith("finetune-")


def _claims_in(api: KubeApi, namespace: str) -> dict[str, Manifest]:
    claims = api.items(core_path(namespace, "persistentvolumeclaims"))
    return {claim["metadata"]["name"]: claim for claim in claims if "deletionTimestamp" not in claim["metadata"]}


def _advice(claims: dict[str, Manifest]) -> str:
    names = ", ".join(list(claims)[:_LISTED])
    choice = f"choose a claim ({names})" if claims else "create a PersistentVolumeClaim and name it"
    return f"{choice} with --set storage.claimName=NAME"
