"""Starts and removes the short-lived pod through which the client reaches a job's storage.

The pod belongs to a batch Job whose deadline is a lease: the client keeps moving it on. If the client is killed or cut
off, the deadline passes, and Kubernetes deletes the Job and the pod.
"""

import secrets
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from finetune_client.cluster.api import ApiError, KubeApi, core_path
from finetune_client.cluster.files_manifest import NAME
from finetune_client.errors import ConnectionLost, FinetuneError
from finetune_operator.manifests import Manifest

_LEASE_SECONDS, _RENEWAL_SECONDS = 25, 4
_POLL_SECONDS, _EXPLAIN_AFTER_SECONDS, _REMOVAL_SECONDS = 0.1, 5, 30
# A node may need minutes to pull the worker's image. Getting a node, or a new volume, takes less.
START_SECONDS, _SCHEDULING_SECONDS = 1800, 300
_STARTING = "it is still starting"
_HOPELESS = ("ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName", "CreateContainerConfigError")


class PodRefused(FinetuneError):
    """The namespace has no room for the pod, or does not admit it."""


def sized(cpu: str, memory: str, cpu_limit: str, memory_limit: str) -> Manifest:
    """A quota on CPU or memory admits only pods that state them."""
    return {"requests": {"cpu": cpu, "memory": memory}, "limits": {"cpu": cpu_limit, "memory": memory_limit}}


class FilesPod:
    def __init__(self, api: KubeApi, namespace: str, report: Callable[[str], None]) -> None:
        self._api, self._report = api, report
        self._name = f"{NAME}-{secrets.token_hex(4)}"
        self._jobs, self._pods = f"/apis/batch/v1/namespaces/{namespace}/jobs", core_path(namespace, "pods")
        self._events = core_path(namespace, "events")
        self._removed = threading.Event()
        self._may_exist = False

    def start(self, template: Manifest, sizes: Sequence[Manifest], seconds: float) -> str:
        """Starts the pod with the first of the resources in `sizes` that is admitted, and returns its name."""
        template = self._admitted(template, sizes)
        spec = {"backoffLimit": 0, "ttlSecondsAfterFinished": 0, "activeDeadlineSeconds": _LEASE_SECONDS}
        metadata = {"name": self._name, "labels": template["metadata"]["labels"]}
        job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec | {"template": template}}
        began, self._may_exist = time.time(), True
        self._create(self._jobs, job)
        threading.Thread(target=self._renew_lease, args=(began,), daemon=True).start()
        return self._wait_until_running(seconds)

    def remove(self) -> None:
        """Waits for the pod to go, since it may hold a claim or a quota that the job's workers need."""
        self._removed.set()
        deadline = time.monotonic() + _REMOVAL_SECONDS
        # If the cluster cannot be reached, the lease removes the pod.
        with suppress(FinetuneError):
            with self._api.ignoring_not_found():
                if self._may_exist:
                    self._api.call("DELETE", f"{self._jobs}/{self._name}", propagationPolicy="Background")
            while self._may_exist and time.monotonic() < deadline and (pod := self._pod()):
                with self._api.ignoring_not_found():
                    self._api.call("DELETE", f"{self._pods}/{pod['metadata']['name']}", gracePeriodSeconds=0)
                time.sleep(_POLL_SECONDS / 2)

    def _admitted(self, template: Manifest, sizes: Sequence[Manifest]) -> Manifest:
        """Tries the pod without creating it, because the Job's controller would report a refusal only as an event."""
        refusals = []
        for resources in sizes:
            spec = template["spec"] | {"containers": [template["spec"]["containers"][0] | {"resources": resources}]}
            pod = {"apiVersion": "v1", "kind": "Pod", "metadata": template["metadata"] | {"name": self._name}}
            try:
                self._create(self._pods, pod | {"spec": spec}, dryRun="All")
                return template | {"spec": spec}
            except PodRefused as refusal:
                refusals.append(refusal)
        raise refusals[0]

    def _create(self, path: str, body: Manifest, **query: str) -> None:
        try:
            self._api.call("POST", path, body, **query)
        except ApiError as error:
            if error.lacks_right:
                raise
            cure = "free some of the quota, or ask for more" if "quota" in str(error) else "correct the job's workers"
            why = str(error).partition(": ")[2].rstrip(".")
            raise PodRefused(f"The pod that moves the job's files is not admitted ({why}): {cure}.") from None

    def _renew_lease(self, began: float) -> None:
        while not self._removed.wait(_RENEWAL_SECONDS):
            with suppress(FinetuneError):
                deadline = {"activeDeadlineSeconds": max(0, int(time.time() - began)) + _LEASE_SECONDS}
                self._api.call("PATCH", f"{self._jobs}/{self._name}", {"spec": deadline})

    def _pod(self) -> Manifest | None:
        return next(iter(self._api.items(self._pods, labelSelector=f"batch.kubernetes.io/job-name={self._name}")), None)

    def _wait_until_running(self, seconds: float) -> str:
        began, explained = time.monotonic(), ""
        while not (pod := self._pod()) or pod["status"]["phase"] != "Running":
            waited, has_node = time.monotonic() - began, bool(pod and pod["spec"].get("nodeName"))
            state = _container_state(pod)
            is_over = waited > (seconds if has_node else min(seconds, _SCHEDULING_SECONDS))
            if is_over or state.get("reason") in _HOPELESS or "exitCode" in state:
                why = state.get("message") or self._explanation(pod)
                cure = "check the job's image and Secrets" if state.get("message") else "check the claim and the nodes"
                raise FinetuneError(f"The pod that moves the job's files does not start ({why.rstrip('.')}): {cure}.")
            if waited > _EXPLAIN_AFTER_SECONDS:
                if (pod and pod["status"]["phase"] == "Failed") or not self._api.find(f"{self._jobs}/{self._name}"):
                    raise ConnectionLost("The pod that moves the job's files was removed as it started: try again.")
                if (why := self._explanation(pod)) not in (explained, _STARTING):
                    self._report(f"Waiting for the pod that moves the files: {(explained := why)}")
            time.sleep(min(2, max(_POLL_SECONDS, waited / 20)))
        return pod["metadata"]["name"]

    def _explanation(self, pod: Manifest | None) -> str:
        name = pod["metadata"]["name"] if pod else self._name
        events = self._api.items(self._events, fieldSelector=f"involvedObject.name={name}")
        events = [event for event in events if event["type"] == "Warning" or event["reason"] == "Pulling"]
        latest = max(events, key=lambda event: int(event["metadata"]["resourceVersion"]), default={})
        return latest.get("message", _STARTING)


def _container_state(pod: Manifest | None) -> Manifest:
    states = (each["state"] for each in (pod["status"].get("containerStatuses", ()) if pod else ()))
    return next((state.get("waiting") or state.get("terminated") or {} for state in states), {})
