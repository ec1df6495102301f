"""A FineTuneJob on a cluster, handled as a user would with kubectl."""

import json

from finetune_operator.manifests.merge import merge
from tests.support.jobs import manifest
from tests.support.trial import read_metrics
from tests.support.waiting import wait_for

ONE_THREAD = [{"name": "OMP_NUM_THREADS", "value": "1"}]


class ClusterJob:
    name = "job"

    def __init__(self, cluster):
        self.cluster = cluster
        self.namespace = cluster.new_namespace()
        self.claim = cluster.claim(self.namespace)

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, namespace=self.namespace, **options)

    def apply(self, **spec):
        spec = merge({"storage": {"claimName": self.claim.name}, "workers": {"env": ONE_THREAD}}, spec)
        self.cluster.apply(manifest(self.name, **spec), self.namespace)

    def patch(self, **spec):
        self.kubectl("patch", "ftj", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    @property
    def status(self):
        return self.cluster.get("ftj", self.name, self.namespace)["status"]

    @property
    def pods(self):
        selector = f"finetune.dev/job-name={self.name}"
        return self.cluster.get("pods", namespace=self.namespace, selector=selector)["items"]

    @property
    def pod_uids(self):
        return {pod["metadata"]["uid"] for pod in self.pods}

    @property
    def event_reasons(self):
        events = self.cluster.get("events", namespace=self.namespace)["items"]
        return {event["reason"] for event in events if event["involvedObject"]["kind"] == "FineTuneJob"}

    @property
    def metrics(self):
        return read_metrics(self.claim.read_text(f"{self.name}/metrics.jsonl"))

    def wait_until(self, timeout=240, **expected):
        """Waits for these values in the status, and returns it."""

        def reached():
            job = self.cluster.get("ftj", self.name, self.namespace)
            status = job["status"]
            if status["observedGeneration"] != job["metadata"]["generation"]:
                return None
            if all(status.get(name) == value for name, value in expected.items()):
                return status
            assert status["phase"] not in ("Failed", "Succeeded"), status
            return None

        return wait_for(reached, f"the status to have {expected}", timeout, interval=0.2)
