"""The chart's ServiceMonitor, and its alerts and dashboard under the real promtool."""

import json
import os
import re
import shutil

import pytest

from tests.controller.chart import NAMESPACE, pod_of, rendered
from tests.support.cluster import debian_packages, install
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.processes import run

pytestmark = pytest.mark.slow

LEADER = 'finetune_operator_leader{pod="%s"}'
RECONCILES = 'finetune_operator_passes_total{result="%s"}'


@pytest.fixture(scope="module")
def objects():
    wanted = {"enabled": True, "labels": {"release": "prometheus"}}
    # The release does not get the usual name, because the alerts' file already holds that one.
    return rendered({"metrics": dict.fromkeys(("serviceMonitor", "prometheusRule", "dashboard"), wanted)}, "other")


@pytest.fixture(scope="module")
def scrape_job(objects):
    (relabeling,) = objects["ServiceMonitor"]["spec"]["endpoints"][0]["relabelings"]
    assert relabeling["targetLabel"] == "job"
    return relabeling["replacement"]


@pytest.fixture(scope="module")
def promtool():
    """Returns Debian's promtool, because conda-forge's Prometheus comes without one."""
    try:
        return shutil.which("promtool") or (
            install.install_once("prometheus", ("prometheus",), debian_packages.unpack) / "usr/bin/promtool"
        )
    except ClusterUnavailableError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"there is no promtool: {error}")


@pytest.fixture
def check(promtool, objects, scrape_job, tmp_path):
    """Has promtool compare queries with their expected samples, given series that have a value a minute."""

    def scraped(series):
        name, labels = series.split("{")
        namespace = "" if "namespace=" in labels else f'namespace="{NAMESPACE}",'
        return f'{name}{{job="{scrape_job}",{namespace}{labels}'

    def check(series: dict[str, str], expectations: list[dict]) -> None:
        inputs = [{"series": scraped(name), "values": values} for name, values in series.items()]
        test = {"interval": "1m", "input_series": inputs, "promql_expr_test": expectations}
        (tmp_path / "rules.json").write_text(json.dumps(objects["PrometheusRule"]["spec"]))
        (tmp_path / "test.json").write_text(json.dumps({"rule_files": ["rules.json"], "tests": [test]}))
        result = run(promtool, "test", "rules", "test.json", cwd=tmp_path, check=False)
        assert result.returncode == 0, result.stdout + result.stderr

    return check


def of_job(metric: str, pod: str = "a", **labels: str) -> str:
    labels |= {"namespace": "team", "name": "bot", "pod": pod}
    return f"finetune_job_{metric}{{{','.join(f'{key}={json.dumps(value)}' for key, value in labels.items())}}}"


def test_the_service_monitor_leads_to_the_pods_port_and_keeps_a_jobs_namespace(objects):
    monitor, service, pod = objects["ServiceMonitor"]["spec"], objects["Service"], pod_of(objects)
    (endpoint,), (port,) = monitor["endpoints"], service["spec"]["ports"]

    assert monitor["selector"]["matchLabels"].items() <= service["metadata"]["labels"].items()
    assert service["spec"]["selector"].items() <= pod["metadata"]["labels"].items()
    assert (endpoint["port"], endpoint["honorLabels"], endpoint["interval"]) == (port["name"], True, "30s")
    assert pod["spec"]["containers"][0]["ports"] == [{"name": port["targetPort"], "containerPort": 8080}]


@pytest.mark.parametrize("kind", ["ServiceMonitor", "PrometheusRule", "ConfigMap"])
def test_monitoring_objects_carry_the_labels_that_select_them(objects, kind):
    assert objects[kind]["metadata"]["labels"]["release"] == "prometheus"


# Each alert has input series, and minutes at which it must or must not fire. No other alert may fire.
STORIES = {
    "FineTuneOperatorHasNoLeader": (
        {LEADER % "a": "1x10 0x30", LEADER % "b": "0x12 1x7 0x10 stale"},
        {12: False, 22: False, 28: True, 60: True},
    ),
    "FineTuneOperatorPassesFail": (
        {RECONCILES % "ok": "0+10x90", RECONCILES % "retry": "0+10x90", RECONCILES % "error": "0+1x40 50+10x50"},
        {40: False, 50: False, 70: True},
    ),
    "FineTuneJobFailed": (
        {
            of_job("phase", phase="Running"): "1x5 stale _x4 1x9",
            of_job("phase", phase="Failed", reason="Diverged"): "_x6 1x4 stale",
        },
        {5: False, 8: True, 15: False},
    ),
    "FineTuneJobKeepsFailing": (
        {of_job("failures_total"): "4x9 5x9 stale", of_job("failures_total", pod="b"): "_x21 6x9 7x90"},
        {25: False, 35: True, 100: False},
    ),
    "FineTuneJobIsNotTraining": (
        {
            of_job("phase", phase="Pending"): "1x29 stale",
            of_job("phase", pod="b", phase="Starting"): "_x31 1x39 stale",
            of_job("phase", pod="b", phase="Suspended"): "_x71 1x90",
        },
        {55: False, 65: True, 150: False},
    ),
    "FineTuneJobCheckpointIsOld": (
        {
            of_job("checkpoint_age_seconds"): "0+60x120",
            of_job("phase", phase="Running"): "1x90 stale",
            of_job("phase", phase="Succeeded"): "_x91 1x30",
        },
        {70: False, 80: True, 115: False},
    ),
}


def test_every_alert_has_a_story(objects):
    groups = objects["PrometheusRule"]["spec"]["groups"]

    assert {rule["alert"] for group in groups for rule in group["rules"]} == set(STORIES)


@pytest.mark.parametrize("alert", STORIES)
def test_an_alert_fires_only_while_it_should(check, alert):
    series, fires = STORIES[alert]
    about = 'namespace="team",name="bot"' if alert.startswith("FineTuneJob") else 'name=""'
    firing = {"labels": f'{{alertname="{alert}"}}', "value": 1}
    queries = [f'count by (alertname) (ALERTS{{alertstate="firing",{labels}}})' for labels in ("", about)]

    check(
        {LEADER % "a": "1x200"} | series,
        [
            {"expr": query, "eval_time": f"{minute}m", "exp_samples": [firing] if expected else []}
            for minute, expected in fires.items()
            for query in queries
        ],
    )


def test_a_job_that_waits_for_its_agent_is_not_training_and_its_storage_is_not_blamed(check):
    waiting = of_job("phase", phase="Running", reason="WaitingForAgent")
    series = {LEADER % "a": "1x200", waiting: "1x120", of_job("checkpoint_age_seconds"): "0+60x120"}
    firing = [{"labels": '{alertname="FineTuneJobIsNotTraining"}', "value": 1}]

    check(series, [{"expr": "count by (alertname) (ALERTS)", "eval_time": "100m", "exp_samples": firing}])


def test_every_query_of_the_dashboard_finds_what_the_operator_exports(check, objects, scrape_job):
    dashboard = json.loads(objects["ConfigMap"]["data"]["finetune-operator.json"])
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    variables = [variable for variable in dashboard["templating"]["list"] if variable["type"] == "query"]
    queries += [re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1] for variable in variables]
    chosen = {"$operator": scrape_job, "$namespace": "team", "$name": "bot", "$__rate_interval": "5m"}
    chosen["$__range"] = "10m"
    gauges = ("step", "steps", "loss", "tokens_per_second", "goodput_ratio", "world_size", "checkpoint_age_seconds")
    exported = [
        *map(of_job, (*gauges, "preemptions_total", "failures_total", "lost_steps_total")),
        of_job("phase", phase="Running"),
        LEADER % "a",
        RECONCILES % "ok",
        *(f'finetune_usage_{name}_total{{namespace="team"}}' for name in ("gpu_seconds", "tokens")),
        'finetune_operator_pass_seconds_bucket{le="1"}',
        'finetune_operator_pass_seconds_bucket{le="+Inf"}',
        'finetune_operator_api_requests_total{method="GET",code="200"}',
        'process_resident_memory_bytes{pod="a"}',
        'process_cpu_seconds_total{pod="a"}',
    ]
    filled = [re.sub(r"\$\w+", lambda match: chosen[match[0]], query) for query in queries]
    one_series = [{"labels": "{}", "value": 1}]

    assert len(filled) > len(variables)
    check(
        dict.fromkeys(exported, "1+1x10"),
        [{"expr": f"count(({query}) > 0)", "eval_time": "10m", "exp_samples": one_series} for query in filled],
    )
