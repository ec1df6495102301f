"""A FineTuneJob on a cluster, handled as a user would with kubectl."""

import json
from contextlib import suppress
from pathlib import Path

import psutil

from finetune_operator.manifests.merge import merge
from tests.support.jobs import manifest
from tests.support.trial import read_metrics
from tests.support.waiting import wait_for

ONE_THREAD = [{"name": "OMP_NUM_THREADS", "value": "1"}]
SABOTEUR = [{"name": "PYTHONPATH", "value": "/storage/hooks"}, {"name": "SABOTAGE", "value": "/storage/sabotage.json"}]
JOB_LABEL = "finetune.dev/job-name"
# As with GPUs, a node has room for one of the job's pods.
ONE_TO_A_NODE = {
    "affinity": {
        "podAntiAffinity": {
            "requiredDuringSchedulingIgnoredDuringExecution": [
                {
                    "topologyKey": "kubernetes.io/hostname",
                    "labelSelector": {"matchExpressions": [{"key": JOB_LABEL, "operator": "Exists"}]},
                }
            ]
        }
    }
}
# Stands for a GPU.
SLOT = "example.com/slot"


def offer_one_slot_on_each_node(cluster):
    for node in cluster.nodes:
        patch = json.dumps({"status": {"capacity": {SLOT: "1"}, "allocatable": {SLOT: "1"}}})
        cluster.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)


def counters(status):
    return {name: status[name] for name in ("attempt", "preemptions", "failures", "lostSteps")}


def curve(metrics):
    return [(line["loss"], line["gradNorm"]) for line in metrics]


class ClusterJob:
    def __init__(self, cluster, storage_class=None):
        self.cluster, self.name = cluster, "job"
        self.namespace = cluster.new_namespace()
        cluster.kubectl("label", "namespace", self.namespace, "pod-security.kubernetes.io/enforce=restricted")
        self.claim = cluster.claim(self.namespace, storage_class)
        self._env = ONE_THREAD

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl(*arguments, namespace=self.namespace, **options)

    def apply(self, **spec):
        job = manifest(self.name, storage={"claimName": self.claim.name}, workers={"env": self._env})
        return self.cluster.apply(merge(job, {"spec": spec}), self.namespace)

    def patch(self, **spec):
        self.kubectl("patch", "ftj", self.name, "--type=merge", "--patch", json.dumps({"spec": spec}))

    def sabotage(self, *faults):
        """Instead of any earlier ones. The first call has to come before `apply`. sabotage.py describes them."""
        if self._env is ONE_THREAD:
            self.claim.put(Path(__file__).with_name("sabotage.py"), "hooks/sitecustomize.py")
            self._env = ONE_THREAD + SABOTEUR
        script = 'printf %s "$0" > /storage/next && mv /storage/next /storage/sabotage.json'
        self.claim.execute("sh", "-c", script, json.dumps(faults))

    @property
    def status(self):
        return self.cluster.get("ftj", self.name, self.namespace)["status"]

    @property
    def pods(self):
        return self.cluster.get("pods", namespace=self.namespace, selector=f"{JOB_LABEL}={self.name}")["items"]

    @property
    def pod_uids(self):
        return {pod["metadata"]["uid"] for pod in self.pods}

    @property
    def members(self):
        """The names of the attempt's pods, the leader's first."""
        return self.status["lifecycle"]["group"]["members"]

    @property
    def rollout_pods(self):
        return [slot["name"] for slot in self.status["lifecycle"]["rollouts"]["slots"]]

    @property
    def storage(self):
        """The claim's folder in the jail, for reading. Polling through kubectl takes more CPU than training does."""
        return Path(f"/proc/{self.cluster.jail.processes_of(f'{self.claim.name}-files')[0].pid}/root/storage")

    def node_of(self, pod):
        return self.cluster.get("pod", pod, self.namespace)["spec"]["nodeName"]

    def process(self, pod, name):
        def found():
            with suppress(psutil.NoSuchProcess):
                return next((each for each in self.cluster.jail.processes_of(pod) if each.name() == name), None)
            return None

        return wait_for(found, f"{name} in {pod}", timeout=120)

    def signal(self, pod, number):
        """Sends a signal to all of a pod's processes, and returns them."""
        processes = self.cluster.jail.processes_of(pod)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        return processes

    @property
    def events(self):
        return self.cluster.get("events", namespace=self.namespace)["items"]

    def messages(self, reason):
        own = (event for event in self.events if event["involvedObject"]["kind"] == "FineTuneJob")
        return [event["message"] for event in own if event["reason"] == reason]

    @property
    def event_reasons(self):
        return {event["reason"] for event in self.events if event["involvedObject"]["kind"] == "FineTuneJob"}

    @property
    def pods_ever(self):
        objects = [event["involvedObject"] for event in self.events]
        return {each["uid"] for each in objects if each["kind"] == "Pod" and each["name"].startswith(f"{self.name}-")}

    @property
    def metrics(self):
        return read_metrics(self.claim.read_text(f"{self.name}/metrics.jsonl"))

    @property
    def writers(self):
        """The claims on the run folder, oldest first."""
        script = f"cd /storage/{self.name}/writers && for file in $(ls -v); do cat $file; echo; done"
        return read_metrics(self.claim.execute("sh", "-c", script).stdout)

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

        return wait_for(reached, f"the status to have {expected}", timeout, interval=0.5)

    def suspend(self):
        self.patch(suspend=True)
        return self.wait_until(phase="Suspended")
