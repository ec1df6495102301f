"""What `finetune status`, `finetune logs` and the client's file transfers make of a job's rollout pods."""

import pytest

from finetune_client.backend import StoredJob, Use
from finetune_client.cli.job_tables import description
from finetune_client.cluster import backend, session
from finetune_client.cluster.api import ApiError
from finetune_client.cluster.kubeconfig import KubeContext
from finetune_client.display import Display
from finetune_client.errors import ConnectionLost
from finetune_operator.lifecycle.decision import CreateWorker
from finetune_operator.manifests.platform import Platform
from finetune_operator.manifests.pod import worker_pod
from finetune_operator.manifests.rollout_pod import rollout_pod
from tests.controller.builders import job
from tests.controller.test_manifests import WAIT
from tests.controller.test_rollout_pods import AGENT, RolloutWorld

WORKER, ROLLOUT = "job-abcdef-0-1", "job-abcdef-r0-1"


class Namespace:
    """Stands in for the API server, with a job's ready pods as the operator builds them. The rollout pod is first."""

    def __init__(self, engine="builtin", storage=None):
        owner = job(**AGENT, rollouts={"replicas": 1, "engine": engine}, storage=storage or {"claimName": "runs"})
        self.job, self.context = StoredJob(owner.to_dict()), KubeContext("test", "default", None)
        self.pods, self.logs = [], {}
        for build, name in ((rollout_pod, ROLLOUT), (worker_pod, WORKER)):
            pod = build(owner, CreateWorker(name, WAIT), Platform())
            pod["spec"]["nodeName"] = "node"
            self.pods.append(
                pod | {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
            )

    def find(self, _path):
        return {"metadata": {}, "spec": {"accessModes": ["ReadWriteMany"]}}

    def items(self, _path, **query):
        terms = list(filter(None, query.get("labelSelector", "").split(",")))
        return [pod for pod in self.pods if all(matches(pod["metadata"]["labels"], term) for term in terms)]

    def lines(self, path, container):
        if (key := (path.split("/")[-2], container)) not in self.logs:
            raise ApiError("The container is waiting to start.", 400)
        yield self.logs[key]


def matches(labels, term):
    name, _, value = term.removeprefix("!").partition("=")
    return labels.get(name) == value if value else (name in labels) != term.startswith("!")


def rollouts_line(world):
    manifest = world.job.to_dict()
    manifest["metadata"]["creationTimestamp"] = "2020-01-01T00:00:00Z"
    return next((line for line in description(manifest, "job") if line.startswith("Rollouts:")), None)


def test_the_status_counts_the_rollout_pods_and_says_why_one_is_not_ready():
    assert rollouts_line(RolloutWorld(replicas=0)) is None
    world = RolloutWorld()
    world.come_up(0, 1, "r0", "r1")
    assert rollouts_line(world) == "Rollouts:   2 of 2 ready, 0 restarts."
    crashed = world.pods[1]
    world.crash(1)
    assert rollouts_line(world) == f"Rollouts:   1 of 2 ready, 1 restarts. Rollout pod {crashed} exited with code 1."


def test_the_status_of_a_suspended_job_counts_no_rollout_pods():
    world = RolloutWorld()
    world.edit(suspend=True)
    assert rollouts_line(world) == "Rollouts:   None at present, 0 restarts."


def test_the_pods_own_logs_have_the_workers_first_and_then_each_started_container_by_name(monkeypatch):
    namespace = Namespace("vllm")
    monkeypatch.setattr(KubeContext, "load", lambda _name: namespace.context)
    monkeypatch.setattr(backend, "KubeApi", lambda _context: namespace)
    cluster = backend.ClusterBackend(Display(), None, None)
    namespace.logs = {(WORKER, "worker"): b"trains\n", (ROLLOUT, "worker"): b"fetches\n"}
    assert list(cluster.worker_output(namespace.job)) == ["trains", f"[{ROLLOUT}/worker] fetches"]
    namespace.logs[ROLLOUT, "vllm"] = b"\x1b[2Jsamples\n"
    assert list(cluster.worker_output(namespace.job))[2:] == [rf"[{ROLLOUT}/vllm] \x1b[2Jsamples"]


@pytest.mark.parametrize("storage", [{}, {"claimName": None, "uri": "s3://bucket/runs"}], ids=["claim", "bucket"])
def test_files_are_read_through_a_worker_and_never_through_a_rollout_pod(monkeypatch, storage):
    def name_the_pod(_api, _namespace, pod, *_):
        raise ConnectionLost(f"Chose {pod}.")

    monkeypatch.setattr(session, "ExecStream", name_the_pod)
    namespace = Namespace(storage=storage)
    files = session.PodSession(namespace, lambda: namespace.job, Use.FOLLOW, print)
    with pytest.raises(ConnectionLost, match=f"Chose {WORKER}"):
        files.wire()
    namespace.pods.pop()
    with pytest.raises(ConnectionLost, match="has no running worker"):
        files.wire()
