"""A real Prometheus, set up as the docs say, watches the operator and its jobs on real nodes."""

import json
import re
from urllib.parse import urlencode

import pytest
from ruamel.yaml import YAML

from tests.services import tiny
from tests.services.availability import needing
from tests.services.service_pod import start_service
from tests.support.cluster import install
from tests.support.cluster.checkout import CHART, ROOT
from tests.support.cluster.pods import CLAIM_MOUNT
from tests.support.cluster_job import ClusterJob
from tests.support.waiting import wait_for

pytestmark = [pytest.mark.matrix, pytest.mark.slow]

SCRAPE_JOB = "finetune-system/finetune-operator"
GPU = "nvidia.com/gpu"


class Prometheus:
    def __init__(self, cluster, scratch):
        with needing("Prometheus"):
            # Debian's build cannot discover pods.
            program = install.conda_tools("prometheus-server", "prometheus==2.34.0") / "bin/prometheus"
        page = (ROOT / "docs/how-to/monitor-the-operator.md").read_text()
        settings = YAML(typ="safe").load(re.search(r"```yaml\n(rule_files:.*?)```", page, re.DOTALL)[1])
        settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
        (scratch / "prometheus.yml").write_text(json.dumps(settings))
        self._cluster, self._namespace = cluster, cluster.new_namespace()
        claim = cluster.claim(self._namespace)
        for file in (program, scratch / "prometheus.yml", CHART / "files/alerts.yaml"):
            claim.put(file, file.name)
        command = [
            f"{CLAIM_MOUNT}/prometheus",
            f"--config.file={CLAIM_MOUNT}/prometheus.yml",
            "--storage.tsdb.path=/tmp",
        ]
        start_service(cluster, self._namespace, claim, "prometheus", {"server": command}, port=9090)

    def get(self, path, **parameters):
        url = f"/api/v1/namespaces/{self._namespace}/pods/prometheus:9090/proxy/api/v1/{path}?{urlencode(parameters)}"
        return json.loads(self._cluster.kubectl("get", f"--raw={url}").stdout)["data"]

    def values(self, query):
        return [float(series["value"][1]) for series in self.get("query", query=query)["result"]]

    def wait_for(self, query, values):
        wait_for(lambda: self.values(query) == values, f"{query} to give {values}", interval=0.5)


@pytest.fixture(scope="module")
def prometheus(own_cluster, tmp_path_factory):
    prometheus = Prometheus(own_cluster, tmp_path_factory.mktemp("prometheus"))
    own_cluster.install_operator()
    prometheus.wait_for("up", [1, 1])
    return prometheus


@pytest.fixture
def job(own_cluster, prometheus):
    job = ClusterJob(own_cluster)
    job.claim.put(tiny.MODEL, "base")
    job.claim.put(tiny.ROWS, "chats.jsonl")
    yield job
    own_cluster.delete_namespace(job.namespace)


def dashboard_queries(namespace):
    dashboard = json.loads((CHART / "files/dashboard.json").read_text())
    chosen = {
        "$operator": SCRAPE_JOB,
        "$namespace": namespace,
        "$name": ".+",
        "$__rate_interval": "1m",
        "$__range": "1h",
    }
    return {
        panel["title"]: re.sub(r"\$\w+", lambda match: chosen[match[0]], target["expr"])
        for panel in dashboard["panels"]
        for target in panel.get("targets", ())
    }


def test_both_replicas_are_found_and_every_rule_evaluates(prometheus):
    prometheus.wait_for(f'sort(finetune_operator_leader{{job="{SCRAPE_JOB}"}})', [0, 1])
    groups = YAML(typ="safe").load(CHART / "files/alerts.yaml")["groups"]
    expected = {rule["alert"]: ("ok", "inactive") for group in groups for rule in group["rules"]}

    def rules():
        loaded = prometheus.get("rules")["groups"]
        return {rule["name"]: (rule["health"], rule["state"]) for group in loaded for rule in group["rules"]}

    wait_for(lambda: rules() == expected, "every rule to be evaluated, and quiet", interval=0.5)


def test_the_dashboard_shows_a_running_job_and_its_tokens_count_once_across_a_change_of_leader(job, prometheus):
    job.sabotage({"on": r"training step \d+", "do": 0.2})
    job.apply(training={"maxSteps": 10**6}, checkpoint={"everySteps": 2})
    job.wait_until(phase="Running")
    for title, query in dashboard_queries(job.namespace).items():
        wait_for(lambda query=query: prometheus.values(f"({query}) >= 0"), f"data in the panel {title}", interval=0.5)

    cluster = job.cluster
    tokens = f'finetune_usage_tokens_total{{namespace="{job.namespace}"}}'
    wait_for(lambda: prometheus.values(f"{tokens} > 0"), "the first leader to count")
    cluster.kubectl("delete", "pod", cluster.leading_operator, namespace=cluster.operator_namespace)
    wait_for(lambda: len(prometheus.values(f"max_over_time({tokens}[1h]) > 0")) == 2, "the next leader to count")
    status = job.suspend()
    prometheus.wait_for(f'finetune_job_step{{namespace="{job.namespace}"}}', [status["progress"]["step"]])
    job.kubectl("delete", "ftj", job.name)
    prometheus.wait_for(f'finetune_job_phase{{namespace="{job.namespace}"}}', [])

    # What the first leader counted after its last scrape is lost, as with any counter.
    (counted,) = prometheus.values(f"sum(max_over_time({tokens}[1h]))")
    assert 0 < counted <= status["usage"]["tokens"] == sum(line["tokens"] for line in job.metrics)
    assert prometheus.values(f"{tokens} > 0"), "the counter outlives the job"


def test_a_failed_job_fires_an_alert_for_its_team_and_is_charged_for_its_gpus(job, prometheus):
    # The nodes claim GPUs that they do not have, which fails the job after its pod has held two.
    patch = json.dumps({"status": {"capacity": {GPU: "2"}, "allocatable": {GPU: "2"}}})
    for node in job.cluster.nodes:
        job.cluster.kubectl("patch", "node", node, "--subresource=status", "--type=merge", "--patch", patch)
    job.apply(workers={"resources": {"limits": {GPU: 2}}}, failurePolicy={"maxFailures": 0})
    job.wait_until(phase="Failed")

    def firing():
        return [alert for alert in prometheus.get("alerts")["alerts"] if alert["state"] == "firing"]

    (alert,) = wait_for(firing, "an alert", interval=0.5)
    about = {"namespace": job.namespace, "name": job.name, "reason": "GpuUnavailable"}
    assert alert["labels"] == {"alertname": "FineTuneJobFailed", "severity": "warning", **about}
    assert alert["annotations"]["summary"].startswith(f"{job.namespace}/job failed with GpuUnavailable.")

    charged = f'sum(finetune_usage_gpu_seconds_total{{namespace="{job.namespace}"}}) > 0'
    wait_for(lambda: prometheus.values(charged) == [job.status["usage"]["gpuSeconds"]], "the charge", interval=0.5)
    job.kubectl("delete", "ftj", job.name)
    wait_for(lambda: not firing(), "the alert to end", interval=0.5)
    assert prometheus.values(charged)
