"""What the chart's values do, and which it refuses."""

import json
import re

import pytest
from ruamel.yaml import YAML

from finetune_operator.settings import OperatorSettings
from tests.controller.chart import NAMESPACE, RELEASE, environment_of, helm_template, pod_of, rendered
from tests.support.cluster.checkout import CHART, ROOT

pytestmark = pytest.mark.slow

DNS = {"to": [{"namespaceSelector": {}}], "ports": [{"protocol": "UDP", "port": 53}]}


@pytest.fixture(scope="module")
def default():
    return rendered({})


def images_of(pod: dict) -> tuple[str, str | None]:
    return pod["spec"]["containers"][0]["image"], environment_of(pod)["FINETUNE_WORKER_IMAGE"]


def policy_of(objects: dict) -> dict:
    return json.loads(environment_of(pod_of(objects))["FINETUNE_NETWORK_POLICY"])


def test_both_images_default_to_the_app_version(default):
    version = YAML(typ="safe").load(CHART / "Chart.yaml")["appVersion"]

    assert images_of(pod_of(default)) == (f"finetune-operator:{version}", f"finetune-worker:{version}")


def test_a_digest_pins_each_image():
    ours, theirs = "sha256:" + "a" * 64, "sha256:" + "b" * 64

    pod = pod_of(rendered({"image": {"tag": 7, "digest": ours}, "worker": {"image": {"tag": "8", "digest": theirs}}}))

    assert images_of(pod) == (f"finetune-operator:7@{ours}", f"finetune-worker:8@{theirs}")


def test_values_reach_the_pod():
    placement = {
        "imagePullSecrets": [{"name": "registry"}],
        "nodeSelector": {"pool": "system"},
        "tolerations": [{"key": "dedicated", "operator": "Exists"}],
        "affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": []}},
        "priorityClassName": "platform",
    }
    images = {"image": {"repository": "a/b", "tag": "1"}, "worker": {"image": {"repository": "c/d", "tag": "2"}}}
    others = {
        "resources": {"limits": {"memory": "1Gi"}},
        "podAnnotations": {"note": "true"},
        "podSecurityContext": {"runAsUser": None, "runAsGroup": None},
    }

    pod = pod_of(rendered(placement | images | others))

    assert {field: pod["spec"][field] for field in placement} == placement
    assert images_of(pod) == ("a/b:1", "c/d:2")
    assert pod["spec"]["containers"][0]["resources"]["limits"] == {"memory": "1Gi"}
    assert pod["metadata"]["annotations"] == {"note": "true"}
    assert set(pod["spec"]["securityContext"]) == {"runAsNonRoot", "seccompProfile"}


def test_pod_labels_cannot_replace_the_selector():
    labels = pod_of(rendered({"podLabels": {"team": "7", "app.kubernetes.io/name": "other"}}))["metadata"]["labels"]

    assert (labels["team"], labels["app.kubernetes.io/name"]) == ("7", "finetune-operator")


def test_the_operator_gets_its_settings():
    pod = pod_of(rendered({"watchNamespaces": ["a", "7"], "gangSeconds": 10_000_000, "logFormat": "text"}))
    expected = {
        "FINETUNE_WORKER_DEFAULTS": '{"env":[],"podTemplate":{}}',
        "FINETUNE_WATCH_NAMESPACES": '["a","7"]',
        "FINETUNE_NAMESPACE": NAMESPACE,
        "FINETUNE_SERVICE_ACCOUNT": pod["spec"]["serviceAccountName"],
        "FINETUNE_LEASE": RELEASE,
        "FINETUNE_HTTP_PORT": "8080",
        "FINETUNE_GANG_SECONDS": "10000000",
        "FINETUNE_LOG_FORMAT": "text",
    }

    assert environment_of(pod).items() >= expected.items()
    assert pod["spec"]["enableServiceLinks"] is False


def test_profiles_the_model_cache_and_the_platforms_uids_reach_the_operator(monkeypatch):
    profile = {
        "resources": {"limits": {"nvidia.com/gpu": 8}},
        "env": [{"name": "A", "value": "$(B)"}],
        "podTemplate": {},
    }
    worker = {"profiles": {"h100": profile}, "modelCache": {"claimName": "models"}}
    pod = pod_of(rendered({"worker": worker, "platformAssignsUids": True}))
    for name, value in environment_of(pod).items():
        monkeypatch.setenv(name, value or "")

    platform = OperatorSettings().platform

    assert platform.worker_profiles["h100"].to_dict() == profile
    assert (platform.model_cache_claim, platform.platform_assigns_uids) == ("models", True)
    assert set(pod["spec"]["securityContext"]) == {"runAsNonRoot", "seccompProfile"}


def test_worker_defaults_leave_the_kubelet_nothing_to_expand():
    defaults = {
        "env": [{"name": "CACHE", "value": '$(FINETUNE_NAMESPACE)/$$(HOME) \\$ "é" {{ x }}\n'}],
        "podTemplate": {"spec": {"activeDeadlineSeconds": 10_000_000}},
    }

    text = environment_of(pod_of(rendered({"worker": {"defaults": defaults}})))["FINETUNE_WORKER_DEFAULTS"]

    assert "$" not in text
    assert json.loads(text, parse_float=str) == defaults


def test_job_policies_admit_the_operator_and_leave_egress_alone(default):
    selector = default["Deployment"]["spec"]["selector"]["matchLabels"]

    assert policy_of(default) == {"enabled": True, "operatorLabels": selector}


@pytest.mark.parametrize(
    ("egress", "expected"),
    [({"enabled": True, "rules": [DNS]}, [DNS]), ({"enabled": True}, []), ({"rules": [DNS]}, None)],
    ids=["rules", "peers only", "not enabled"],
)
def test_worker_egress_is_passed_on_only_when_enabled(egress, expected):
    assert policy_of(rendered({"networkPolicy": {"workerEgress": egress}})).get("egress") == expected


def test_the_operator_is_reachable_only_on_its_port_and_from_whom_is_named(default):
    scrapers = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "monitoring"}}}]
    ports = [{"protocol": "TCP", "port": pod_of(default)["spec"]["containers"][0]["ports"][0]["containerPort"]}]

    narrowed = rendered({"networkPolicy": {"metricsFrom": scrapers}})["NetworkPolicy"]["spec"]

    assert default["NetworkPolicy"]["spec"]["ingress"] == [{"ports": ports}]
    assert narrowed == {
        "podSelector": default["Deployment"]["spec"]["selector"],
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"ports": ports, "from": scrapers}],
        "egress": [{}],
    }


def test_what_is_turned_off_is_left_out(default):
    objects = rendered({"networkPolicy": {"enabled": False}, "podDisruptionBudget": {"enabled": False}})

    assert set(default) - set(objects) == {"NetworkPolicy", "PodDisruptionBudget"}
    assert not set(default) & {"CustomResourceDefinition", "ServiceMonitor", "PrometheusRule", "ConfigMap"}
    assert policy_of(objects)["enabled"] is False


def test_a_parent_chart_may_pass_its_own_values(default):
    assert rendered({"global": {"anything": 1}, "enabled": True}) == default


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"replica": 2}, "replica"),
        ({"worker": {"image": {"tags": "1"}}}, "tags"),
        ({"worker": {"defaults": {"podTemplate": {"tolerations": []}}}}, "tolerations"),
        ({"worker": {"defaults": {"env": [{"name": "A", "value": 1}]}}}, "env/0/value"),
        ({"worker": {"profiles": {"a": {"nodeSelector": {}}}}}, "nodeSelector"),
        ({"image": {"digest": "abc"}}, "digest"),
        ({"watchNamespaces": [""]}, "watchNamespaces"),
        ({"watchNamespaces": ["a", "a"]}, "watchNamespaces"),
        ({"logFormat": "yaml"}, "logFormat"),
        ({"metrics": {"serviceMonitor": {"interval": "30"}}}, "interval"),
        # The API server would take a rule without `to` as one for every destination.
        ({"networkPolicy": {"workerEgress": {"rules": [{"too": []}]}}}, "too"),
        ({"networkPolicy": {"enabled": False, "workerEgress": {"enabled": True}}}, "needs networkPolicy.enabled"),
    ],
    ids=str,
)
def test_a_mistake_is_refused_by_name(values, named):
    result = helm_template(values, check=False)

    assert result.returncode
    assert named in result.stderr


def test_every_value_is_documented():
    documented = set(re.findall(r"`([\w.]+)`", (ROOT / "docs/reference/chart-values.md").read_text()))

    def undocumented(value, path):
        # A free-form map is described as a whole.
        if isinstance(value, dict) and value and not path.endswith(("resources", "labels", "podSecurityContext")):
            return [name for key in value for name in undocumented(value[key], f"{path}.{key}".lstrip("."))]
        return [] if path in documented else [path]

    assert undocumented(YAML(typ="safe").load(CHART / "values.yaml"), "") == []


def test_the_documented_examples_are_accepted():
    pages = ("install-the-operator", "monitor-the-operator", "set-up-gpu-nodes", "share-a-cluster")
    text = "".join((ROOT / f"docs/how-to/{page}.md").read_text() for page in pages)
    blocks = re.findall(r"```yaml\n(.*?)```", text, re.DOTALL)
    # The other blocks are parts of a job, or Prometheus's own settings.
    others = {"metadata", "spec", "scrape_configs"}
    examples = [values for values in map(YAML(typ="safe").load, blocks) if others.isdisjoint(values)]

    assert examples
    assert [helm_template(values, check=False).stderr for values in examples] == [""] * len(examples)
