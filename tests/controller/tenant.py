"""A namespace on a control plane with no nodes, as its user sees it."""

import json

from tests.support.jobs import manifest
from tests.support.waiting import wait_for


def claim(name="runs", mode="ReadWriteMany"):
    spec = {"accessModes": [mode], "resources": {"requests": {"storage": "1Gi"}}}
    return {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": spec}


class Tenant:
    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, cluster.new_namespace()
        cluster.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.apply(claim())

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, namespace=self.namespace, **options)

    def apply(self, body):
        return self.cluster.apply(body, self.namespace)

    def submit(self, name="job", labels=None, **spec):
        job = manifest(name, **spec)
        job["metadata"]["labels"] = labels or {}
        return self.apply(job)

    def get(self, kind, name=None):
        found = self.cluster.get(kind, name, self.namespace)
        return found if name else {item["metadata"]["name"]: item for item in found["items"]}

    def set_pod_status(self, pod, **status):
        self.kubectl("patch", "pod", pod, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status}))

    def pods_when(self, count, without=(), timeout=60):
        def found():
            pods = self.get("pods")
            return [pods] if len(pods) == count and not set(without) & set(pods) else None

        return wait_for(found, f"{count} pods", timeout)[0]

    def status_when(self, reason, name="job", timeout=60):
        self.kubectl("wait", f"ftj/{name}", f"--for=jsonpath={{.status.reason}}={reason}", f"--timeout={timeout}s")
        return self.get("ftj", name)["status"]
