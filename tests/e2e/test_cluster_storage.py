"""Jobs on real kubelets whose storage is full, changes under them, or is a bucket."""

import json

import pytest

from tests.e2e.paced import TRAINING, assert_undisturbed, start
from tests.support import s3
from tests.support.cluster.jail.layout import SMALL_STORAGE_CLASS
from tests.support.cluster.pods import restricted_pod
from tests.support.cluster_job import ONE_THREAD, counters, curve
from tests.support.trial import read_metrics
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.real_nodes, pytest.mark.matrix]

FILL_THE_BUCKET = """
import boto3, pathlib
s3 = boto3.client("s3")
s3.list_buckets()["Buckets"] or s3.create_bucket(Bucket="runs")
for path in (*pathlib.Path("/storage/base").iterdir(), pathlib.Path("/storage/chats.jsonl")):
    s3.upload_file(path, "runs", f"shared/{path.relative_to('/storage')}")
"""
PRINT_A_FILE = """
import boto3, sys
sys.stdout.buffer.write(boto3.client("s3").get_object(Bucket="runs", Key=sys.argv[1])["Body"].read())
"""


def test_a_full_disk_is_a_named_wait_and_an_edited_source_changes_nothing(make_cluster_job, jail, make_trial):
    job = make_cluster_job(SMALL_STORAGE_CLASS)
    start(job, "fsdp", checkpoint={"everySteps": 3})
    job.claim.execute("sh", "-c", "cat /dev/zero > /storage/filler; true")
    status = job.wait_until(phase="Recovering", reason="StorageUnavailable")
    assert "No space left on device" in status["message"]
    job.claim.execute("rm", "/storage/filler")
    assert counters(job.wait_until(phase="Running")) == {"attempt": 1, "preemptions": 0, "failures": 0, "lostSteps": 0}

    job.claim.execute("sh", "-c", "head -3 /storage/chats.jsonl >> /storage/chats.jsonl")
    job.patch(checkpoint={"keep": 3})
    assert job.wait_until(phase="Running", attempt=2)["data"]["rows"] == 22
    assert assert_undisturbed(job, make_trial, "fsdp")["lostSteps"] == 0


def serve_a_bucket(job):
    """Serves a bucket with the job's inputs from a pod, since nodes cannot reach this machine's loopback.

    Returns the variables for it, and a function that runs Python with them.
    """
    job.claim.put(s3.weed(), "weed")
    start_it = 'cd /tmp && printf %s "$0" > identities.json && exec /storage/weed "$@"'
    arguments = s3.weed_arguments("$(ADDRESS)", range(9000, 9008))
    pod = restricted_pod(
        "s3", job.cluster.worker_image, ["sh", "-c", start_it, json.dumps(s3.IDENTITIES)], job.claim.name
    )
    address = {"name": "ADDRESS", "valueFrom": {"fieldRef": {"fieldPath": "status.podIP"}}}
    pod["spec"]["containers"][0] |= {"args": arguments, "env": [address]}
    job.cluster.apply(pod, job.namespace)
    job.kubectl("wait", "pod/s3", "--for=condition=Ready", "--timeout=120s")
    environment = s3.environment_for(f"http://{job.cluster.get('pod', 's3', job.namespace)['status']['podIP']}:9000")

    def python(*arguments, **options):
        variables = (f"{name}={value}" for name, value in environment.items())
        return job.kubectl("exec", "s3", "--", "env", *variables, "python", "-c", *arguments, **options)

    wait_for(lambda: python(FILL_THE_BUCKET, check=False).returncode == 0, "the bucket to take the inputs", 120)
    return [{"name": name, "value": value} for name, value in environment.items()], python


def test_a_replacement_finds_the_model_in_the_shared_cache_under_a_uid_of_the_platform(cluster_job, jail, reinstall):
    job = cluster_job
    cache, (variables, _) = job.cluster.claim(job.namespace), serve_a_bucket(job)
    reinstall(f"--set=worker.modelCache.claimName={cache.name}", "--set=platformAssignsUids=true")
    # The template stands for OpenShift's admission, which gives a pod the group 0 and a uid that has no name.
    assigned = {"spec": {"securityContext": {"runAsUser": 23456, "runAsGroup": 0}}}
    workers = {"env": ONE_THREAD + variables, "podTemplate": assigned}
    job.apply(training=TRAINING, model={"path": "s3://runs/shared/base"}, workers=workers)
    job.wait_until(phase="Running")

    def cached_weights():
        return cache.execute("find", "/storage", "-name", "model.safetensors", "-printf", "%U %i %T@\n").stdout

    before = cached_weights()
    assert (before.split()[0], before.count("\n")) == ("23456", 1)
    job.cluster.evict(job.members[0], job.namespace)
    job.wait_until(phase="Running", attempt=2)
    assert cached_weights() == before
    own_disk = job.kubectl("exec", job.members[0], "--", "find", "/home/worker", "/tmp", "-name", "*.safetensors")
    assert own_disk.stdout == ""
    assert "fsGroup" not in job.cluster.get("pod", job.members[0], job.namespace)["spec"]["securityContext"]
    assert counters(job.suspend()) == {"attempt": 2, "preemptions": 1, "failures": 0, "lostSteps": 0}


def test_two_namespaces_with_one_job_name_share_a_bucket(make_cluster_job, make_trial):
    jobs = [make_cluster_job(), make_cluster_job()]
    variables, python = serve_a_bucket(jobs[0])
    env = ONE_THREAD + variables
    for seed, job in enumerate(jobs):
        storage = {"claimName": None, "uri": "s3://runs/shared"}
        job.apply(training={**TRAINING, "maxSteps": 6, "seed": seed}, storage=storage, workers={"env": env})
    for seed, job in enumerate(jobs):
        status = job.wait_until(phase="Succeeded")
        assert status["output"]["model"] == f"s3://runs/shared/{job.namespace}/job/model"
        assert counters(status) == {"attempt": 1, "preemptions": 0, "failures": 0, "lostSteps": 0}
        undisturbed = make_trial(training={**TRAINING, "maxSteps": 6, "seed": seed})
        undisturbed.finish()
        metrics = read_metrics(python(PRINT_A_FILE, f"shared/{job.namespace}/job/metrics.jsonl").stdout)
        assert curve(metrics) == undisturbed.curve
