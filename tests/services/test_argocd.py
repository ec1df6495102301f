"""A real Argo CD installs the chart and runs jobs on real nodes, from the examples in a Git repository."""

import json

import pytest

from tests.gitops.examples import EXAMPLES, documents
from tests.services import tiny
from tests.services.argocd import NAMESPACE, REPOSITORY, ArgoCD, tools
from tests.services.availability import needing
from tests.support.cluster.checkout import CHART, ROOT
from tests.support.cluster_job import JOB_LABEL, ONE_THREAD
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.matrix, pytest.mark.slow]

OPERATOR, JOBS, TEAM = "finetune-operator", "finetune-jobs", "helpdesk-trial"
OVERLAY = "kustomize/overlays/trial"
# The jail has no way to the Hub, so the example's model is replaced by a tiny one in a ConfigMap.
TINY_MODEL = {
    "/spec/model": {"path": "/model"},
    "/spec/workers/env": ONE_THREAD,
    "/spec/workers/podTemplate/spec/volumes/-": {"name": "model", "configMap": {"name": "model"}},
    "/spec/workers/podTemplate/spec/containers/0/volumeMounts/-": {"name": "model", "mountPath": "/model"},
}
ENDLESS = {"/spec/training/maxSteps": 10**6, "/spec/workers/podTemplate/spec/nodeSelector": {"pool": "training"}}


class Platform:
    """What a team does to the example's overlay in Git, and what Argo CD then says."""

    def __init__(self, cluster, scratch):
        self.cluster, self.argo, self._scratch = cluster, ArgoCD(cluster), scratch
        self.argo.put(tiny.MODEL, f"examples/gitops/{OVERLAY}/model")

    def commit(self, name, changes=None, patches=()):
        """Makes the example's job, with these values by their JSON paths, the only job in Git."""
        self.job = f"{name}-trial"
        (overlay,) = documents(f"{OVERLAY}/kustomization.yaml")
        values = {"/metadata/name": name, **TINY_MODEL, **(changes or {})}
        operations = [{"op": "add", "path": path, "value": value} for path, value in values.items()]
        overlay["patches"] += [{"target": {"kind": "FineTuneJob"}, "patch": json.dumps(operations)}, *patches]
        overlay["configMapGenerator"] = [{"name": "model", "files": [f"model/{f.name}" for f in tiny.MODEL.iterdir()]}]
        overlay["labels"] = [{"pairs": {"team": "helpdesk"}}]
        (self._scratch / "overlay").write_text(json.dumps(overlay))
        self.argo.put(self._scratch / "overlay", f"examples/gitops/{OVERLAY}/kustomization.yaml")
        self.argo.commit()

    def push(self, *arguments, **options):
        self.commit(*arguments, **options)
        self.argo.refresh(JOBS)

    def wait_for(self, phase, health):
        """Waits for the job's phase, and then for Argo CD to be in sync and to give the job and itself this health."""
        wait_for(lambda: self.jobs.get(self.job, {}).get("status", {}).get("phase") == phase, phase, 150, interval=1)

        def agrees(status):
            healths = (status["health"]["status"], self.entry(status).get("health", {}).get("status"))
            return status["sync"]["status"] == "Synced" and healths == (health, health)

        return self.argo.status_when(JOBS, agrees)

    def entry(self, status):
        return next((each for each in status.get("resources", ()) if each["name"] == self.job), {})

    @property
    def jobs(self):
        return {job["metadata"]["name"]: job for job in self.cluster.get("ftj", namespace=TEAM)["items"]}

    @property
    def pods(self):
        return self.cluster.get("pods", namespace=TEAM, selector=JOB_LABEL)["items"]


def is_synced_and_healthy(status):
    return (status["sync"]["status"], status["health"]["status"]) == ("Synced", "Healthy")


@pytest.fixture(scope="module")
def platform(own_cluster, tmp_path_factory):
    """Follows docs/how-to/use-gitops.md. The jobs' application has begun to sync before there is an operator."""
    cluster = own_cluster
    with needing("Argo CD"):
        tools()
    default = {"name": cluster.storage_class, "annotations": {"storageclass.kubernetes.io/is-default-class": "true"}}
    storage_class = {"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": default}
    cluster.apply(storage_class | {"provisioner": "kubernetes.io/no-provisioner"})
    platform = Platform(cluster, tmp_path_factory.mktemp("overlay"))
    platform.commit("first", ENDLESS)
    argo, in_git = platform.argo, {"repoURL": f"file://{REPOSITORY}", "targetRevision": "main"}
    argo.kubectl("patch", "configmap", "argocd-cm", "--patch-file", EXAMPLES / "argocd/argocd-cm.yaml")

    (jobs,), (operator,) = documents("argocd/jobs.yaml"), documents("argocd/operator.yaml")
    jobs["spec"]["source"] |= in_git
    cluster.apply(jobs, NAMESPACE)
    argo.status_when(JOBS, lambda status: status.get("operationState", {}).get("retryCount"))

    source = operator["spec"]["source"]
    del source["chart"]
    source |= in_git | {"path": str(CHART.relative_to(ROOT))}
    values = source["helm"]["valuesObject"]
    for block, image in ((values, cluster.operator_image), (values["worker"], cluster.worker_image)):
        block["image"] = dict(zip(("repository", "tag"), image.split(":"), strict=True))
    cluster.apply(operator, NAMESPACE)
    cluster.has_operator = True
    cluster.namespaces.append(TEAM)
    argo.status_when(OPERATOR, is_synced_and_healthy)
    platform.wait_for("Pending", "Progressing")
    return platform


def test_the_chart_stays_in_sync_once_the_cluster_has_filled_in_its_objects(platform):
    argo = platform.argo
    before = argo.status_when(OPERATOR, lambda status: status.get("operationState", {}).get("phase") == "Succeeded")
    argo.commit()
    argo.refresh(OPERATOR)
    after = argo.status_when(OPERATOR, is_synced_and_healthy)
    assert {"CustomResourceDefinition", "Deployment", "ClusterRole"} <= {each["kind"] for each in after["resources"]}
    assert (after["operationState"], after.get("conditions")) == (before["operationState"], None)


def test_a_jobs_health_follows_its_life_and_argo_cd_leaves_its_pods_alone(platform):
    cluster = platform.cluster
    platform.push("first", ENDLESS)
    waiting = platform.wait_for("Pending", "Progressing")
    assert platform.entry(waiting)["health"]["message"]

    cluster.kubectl("label", "nodes", "--all", "pool=training")
    platform.wait_for("Running", "Healthy")
    job, (pod,) = platform.jobs[platform.job], platform.pods
    assert job["spec"]["data"]["train"][0]["format"] == "auto", "a default inside a list, which is no drift"
    assert job["metadata"]["labels"] == {"team": "helpdesk", "app.kubernetes.io/instance": JOBS}
    assert pod["metadata"]["labels"]["team"] == "helpdesk"
    assert JOBS not in pod["metadata"]["labels"].values()

    # A sync that prunes, and changes nothing that concerns the pod.
    annotated = ENDLESS | {"/metadata/annotations": {"note": "second sync"}}
    platform.push("first", annotated)
    synced = platform.wait_for("Running", "Healthy")
    kinds = {"Namespace", "ConfigMap", "PersistentVolumeClaim", "FineTuneJob"}
    assert {each["kind"] for each in synced["resources"]} == kinds
    assert [each["metadata"]["uid"] for each in platform.pods] == [pod["metadata"]["uid"]]
    assert platform.jobs[platform.job]["metadata"]["generation"] == job["metadata"]["generation"]

    cluster.kubectl("label", "nodes", "--all", "pool-")
    cluster.evict(pod["metadata"]["name"], TEAM)
    platform.wait_for("Recovering", "Progressing")

    platform.push("first", annotated | {"/spec/suspend": True})
    platform.wait_for("Suspended", "Suspended")
    cluster.kubectl("patch", "ftj", platform.job, "--type=merge", '--patch={"spec":{"suspend":false}}', namespace=TEAM)
    wait_for(lambda: platform.jobs[platform.job]["spec"]["suspend"], "Argo CD to undo the edit", 120, interval=1)

    platform.push("first", annotated | {"/spec/suspend": True, "/spec/training/learningRate": 0.5})
    refused = platform.argo.status_when(JOBS, lambda status: "training" in json.dumps(status.get("conditions")))
    (condition,) = refused["conditions"]
    assert (refused["sync"]["status"], condition["type"]) == ("Unknown", "ComparisonError")
    assert "spec.training is fixed because training has begun" in condition["message"]
    assert platform.jobs[platform.job]["spec"]["training"]["learningRate"] == 1e-3


def test_a_failed_job_is_degraded_and_a_renamed_one_replaces_it_and_succeeds(platform):
    platform.push("mistaken", {"/spec/model": {"path": "/nowhere"}})
    failed = platform.wait_for("Failed", "Degraded")
    assert "/nowhere" in platform.entry(failed)["health"]["message"]

    platform.push("corrected")
    platform.wait_for("Succeeded", "Healthy")
    assert {name: job["status"]["progress"]["step"] for name, job in platform.jobs.items()} == {platform.job: 10}


def test_a_claim_that_is_taken_out_of_git_stays(platform):
    removal = {
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": {"name": "training"},
        "$patch": "delete",
    }
    platform.push("idle", {"/spec/suspend": True}, patches=[{"patch": json.dumps(removal)}])

    def has_synced(status):
        # Argo CD clears the last operation's state as it begins the next.
        operation = status.get("operationState", {})
        return (operation.get("phase"), operation.get("syncResult", {}).get("revision")) == ("Succeeded", argo.revision)

    argo = platform.argo
    status = argo.status_when(JOBS, has_synced)
    results = status["operationState"]["syncResult"]["resources"]
    assert status["sync"]["status"] == "OutOfSync"
    assert [each["status"] for each in results if each["kind"] == "PersistentVolumeClaim"] == ["PruneSkipped"]
    assert "deletionTimestamp" not in platform.cluster.get("pvc", "training-trial", TEAM)["metadata"]
