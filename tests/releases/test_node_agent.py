"""A job keeps its worker image through an upgrade, so today's operator has to work with a release's node agents.

The first tests use the recorded messages and always run. The last run the release's own code, from git's history.
"""

import asyncio
import json
import os
import shutil
import sys
from datetime import datetime

import pytest

from finetune_api.job import FineTuneJob
from finetune_api.messages import Report
from finetune_operator.lifecycle.decide import decide
from finetune_operator.lifecycle.observed import ObservedState, Worker
from tests.releases.comparison import changes, fields_of, paths_in, refusals
from tests.releases.curves import assert_same_curve
from tests.releases.edited_job import EDITED_STRATEGY, PACE, orders_in, run_with_an_edit
from tests.releases.inventory import message_schemas
from tests.releases.release import SABOTAGE_SOURCE, install_sabotage, job_in, python_path
from tests.support.cluster.checkout import ROOT
from tests.support.cluster.processes import run
from tests.support.cluster_job import ClusterJob, counters
from tests.support.trial import read_metrics

_WHERE_IS_THE_WORKER = "import finetune_worker; print(finetune_worker.__file__)"


def decide_at(reconcile):
    """Returns what today's operator decides where it finds the job and its node agents as the release's did."""
    workers = {
        name: Worker(name, "running", "127.0.0.1", assigned=(assignment["order"], assignment["attempt"]))
        for name, assignment in reconcile["assignments"].items()
    }
    reports = {name: Report.model_validate(report) for name, report in reconcile["reports"].items()}
    job = FineTuneJob.model_validate(reconcile["job"])
    return decide(job, ObservedState(workers, reports), datetime.fromisoformat(reconcile["time"]))


def test_each_side_can_read_all_that_the_other_may_send(release):
    old, new = release.read("messages"), message_schemas()

    assert refusals(old["Report"], new["Report"]) == []
    assert refusals(new["Assignment"], old["Assignment"], ignores_unknown=True) == []
    assert fields_of(old["Assignment"]).keys() <= fields_of(new["Assignment"]).keys()


def test_an_upgrade_at_any_point_of_a_job_changes_no_order(release):
    for number, reconcile in enumerate(release.read("reconciles")):
        decision = decide_at(reconcile)

        orders, status = orders_in(decision), decision.status.to_dict()
        assert len(decision.actions) == len(orders) == len(reconcile["orders"]), number
        assert changes(reconcile["orders"], orders) == [], number
        kept = ("phase", "attempt", "preemptions", "failures", "lostSteps", "runId", "progress", "checkpoint", "output")
        assert changes({key: value for key, value in reconcile["status"].items() if key in kept}, status) == [], number


def test_its_job_files_reach_its_node_agents_with_no_field_that_they_would_refuse(release):
    schema = release.read("crd")["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]
    known = fields_of(schema)
    for name, path in release.job_files.items():
        job = job_in(path)
        job["metadata"]["uid"], job["spec"]["suspend"] = "abcdef-123", False

        orders = orders_in(decide(FineTuneJob.model_validate(job), ObservedState({}), datetime.now().astimezone()))

        assert orders, name
        assert {path for order in orders.values() for path in paths_in(order["spec"], known)} <= known.keys(), name


@pytest.fixture
def source(release, tmp_path):
    """The release's packages, taken from git's history. They run on today's libraries."""
    commit = release.read("source")["commit"]
    if not shutil.which("git") or run("git", "cat-file", "-e", commit, cwd=ROOT, check=False).returncode:
        # A workflow that fetches the history sets the variable, so that losing the history cannot go unnoticed.
        give_up = pytest.fail if os.environ.get("REQUIRE_GIT_HISTORY") else pytest.skip
        give_up(f"the code of {release} is commit {commit:.7}, which this copy lacks. Run `git fetch --unshallow`.")
    archive = tmp_path / "source.tar"
    run("git", "archive", f"--output={archive}", commit, "crds", "worker_image", SABOTAGE_SOURCE, cwd=ROOT)
    (folder := tmp_path / "source").mkdir()
    run("tar", "--extract", f"--file={archive}", cwd=folder)
    install_sabotage(folder, folder / "hooks")
    return folder


def import_path(source):
    return f"{source}/hooks{os.pathsep}{python_path(source)}"


@pytest.mark.slow
def test_its_node_agent_runs_a_job_to_the_end_through_an_edit(release, source, tmp_path, monkeypatch):
    storage = shutil.copytree(release.storage, tmp_path / "storage", ignore=lambda *_: release.interruptions)
    job = release.training_job("finished")
    job["metadata"]["uid"] = "abcdef-123"
    # This process keeps today's packages, and the node agents that it starts get the release's.
    monkeypatch.setenv("PYTHONPATH", import_path(source))
    monkeypatch.setenv("SABOTAGE", str(tmp_path / "sabotage.json"))
    assert run(sys.executable, "-P", "-c", _WHERE_IS_THE_WORKER).stdout.startswith(str(source))

    reconciles = asyncio.run(run_with_an_edit(job, storage))

    status = reconciles[-1]["status"]
    assert (status["phase"], status["strategy"]) == ("Succeeded", EDITED_STRATEGY), status
    orders = [order["order"] for each in reconciles for order in each["orders"].values()]
    assert orders == ["wait", "run", "drain", "run", "exit"]
    assert counters(status) == {"attempt": 2, "preemptions": 0, "failures": 0, "lostSteps": 0}
    assert 0 < status["resumedFromStep"] < status["progress"]["step"] == status["progress"]["totalSteps"]
    assert status["output"] == {"model": str(storage / "finished/model")}
    assert_same_curve(read_metrics((storage / "finished/metrics.jsonl").read_text()), release, "finished")


@pytest.mark.matrix
@pytest.mark.real_nodes
def test_its_node_agents_on_real_kubelets_run_a_job_to_the_end_through_an_eviction(release, source, cluster):
    if not cluster.has_operator:
        cluster.install_operator()
    job, spec = ClusterJob(cluster), release.training_job("finished")["spec"]
    try:
        (source / "sabotage.json").write_text(json.dumps([PACE | {"do": 5}]))
        job.claim.put(source, "source")
        for name in ("base", "chats.jsonl"):
            job.claim.put(release.storage / name, name)
        variables = {"PYTHONPATH": import_path("/storage/source"), "SABOTAGE": "/storage/source/sabotage.json"}
        spec["workers"]["env"] += [{"name": name, "value": value} for name, value in variables.items()]
        spec["workers"]["nodes"], spec["storage"]["claimName"] = 2, job.claim.name

        job.apply(**spec)
        job.wait_until(phase="Running")
        where = job.kubectl("exec", job.members[0], "--", "python", "-c", _WHERE_IS_THE_WORKER).stdout
        cluster.evict(job.members[1], job.namespace)
        job.wait_until(attempt=2)
        job.claim.execute("rm", variables["SABOTAGE"])
        status = job.wait_until(phase="Succeeded")

        assert where.startswith("/storage/source/")
        assert counters(status) == {"attempt": 2, "preemptions": 1, "failures": 0, "lostSteps": 0}
        assert 0 < status["resumedFromStep"] < status["progress"]["step"]
        assert_same_curve(job.metrics, release, "finished")
    finally:
        cluster.delete_namespace(job.namespace)
