"""Jobs on real kubelets, from the images that the Dockerfiles make."""

import pytest
from ruamel.yaml import YAML

from finetune_operator.manifests.merge import merge
from tests.support.cluster.jail import layout
from tests.support.cluster_job import ONE_THREAD, ClusterJob
from tests.support.jobs import ROOT

pytestmark = [pytest.mark.images, pytest.mark.timeout(3600)]


def enforce_restricted_profile(cluster, namespace):
    cluster.kubectl("label", "--overwrite", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    plain = cluster.kubectl("run", "plain", "--image=none", "--dry-run=server", namespace=namespace, check=False)
    assert 'violates PodSecurity "restricted' in plain.stderr


@pytest.fixture(scope="module")
def operator(built_cluster):
    built_cluster.kubectl("create", "namespace", built_cluster.operator_namespace)
    built_cluster.kubectl("wait", "--for=create", "serviceaccount/default", namespace=built_cluster.operator_namespace)
    enforce_restricted_profile(built_cluster, built_cluster.operator_namespace)
    built_cluster.install_operator()


@pytest.fixture
def job(built_cluster, operator, tiny_model):
    job = ClusterJob(built_cluster)
    enforce_restricted_profile(built_cluster, job.namespace)
    job.claim.put(tiny_model(), "base")
    yield job
    built_cluster.delete_namespace(job.namespace)


def apply_example(job, **spec):
    """examples/finetune.yaml, with the tiny model and the test's claim."""
    example, _, rows = YAML(typ="safe").load_all(ROOT / "examples/finetune.yaml")
    example["metadata"]["name"] = job.name
    local = {
        "model": {"name": None, "path": "base"},
        "storage": {"claimName": job.claim.name},
        "workers": {"env": ONE_THREAD},
    }
    job.cluster.apply(rows, job.namespace)
    job.cluster.apply(merge(example, {"spec": merge(local, spec)}), job.namespace)


def test_the_example_survives_an_eviction_and_succeeds(job):
    apply_example(job, training={"maxSteps": 300})
    job.wait_until(phase="Running")
    pods = job.pods
    assert len({pod["spec"]["nodeName"] for pod in pods}) == 2
    assert {pod["spec"]["containers"][0]["image"] for pod in pods} == {job.cluster.worker_image}
    leader, follower = (pod["metadata"]["name"] for pod in pods)
    assert layout.BORROWED.name not in job.kubectl("exec", leader, "--", "cat", "/proc/1/mountinfo").stdout

    job.cluster.evict(follower, job.namespace)

    status = job.wait_until(phase="Succeeded", timeout=600)
    assert [status[name] for name in ("attempt", "preemptions", "failures", "lostSteps")] == [2, 1, 0, 0]
    assert 0 < status["resumedFromStep"] < 300
    metrics = job.metrics
    assert [line["step"] for line in metrics] == list(range(1, 301))
    assert metrics[-1]["loss"] < metrics[0]["loss"]
    assert '"r": 16' in job.claim.read_text("job/model/adapter_config.json")


def test_every_other_engine_trains_in_the_workers_image(job):
    apply_example(job, training={"maxSteps": 10**6}, strategy={"type": "ddp"})
    job.wait_until(phase="Running", strategy="ddp")
    for attempt, engine in enumerate(("deepspeed", "megatron", "megatron-fsdp"), start=2):
        job.patch(strategy={"type": engine})
        assert job.wait_until(phase="Running", strategy=engine, attempt=attempt)["failures"] == 0
