"""The chart's ValidatingAdmissionPolicy, on a real API server."""

import json

import pytest

from finetune_operator.manifests.merge import merge
from tests.controller.chart import helm_template, rendered
from tests.support.jobs import install_crd, manifest
from tests.support.waiting import wait_for

pytestmark = pytest.mark.control_plane

GRPO = {"method": "grpo", "grpo": {"rewards": [{"name": "a", "source": "def reward(**_): return 1"}]}}
TEMPLATE = {"spec": {"nodeSelector": {"pool": "a"}}}
CODE = {"code": {"path": "shop", "requirements": ["jiwer"]}}


def scored_by(**metric):
    return {"data": {"evalFraction": 0.1}, "evaluation": {"metrics": [{"name": "exactMatch", **metric}]}}


OLD = {
    **CODE,
    **scored_by(entrypoint="shop:score"),
    "workers": {"nodes": 9, "image": "other/x:1", "podTemplate": TEMPLATE},
    "model": {"trustRemoteCode": True},
    "rollouts": {"replicas": 2, "image": "other/y:1", "podTemplate": TEMPLATE},
    **GRPO,
}
POLICIES = {
    "strict": {"maxNodes": 4, "allowPodTemplate": False, "allowTrustRemoteCode": False, "allowUserCode": False},
    "images": {},
}


def answer_to(cluster, namespace, name="job", **spec):
    arguments = ("apply", "--dry-run=server", "--filename=-")
    return cluster.kubectl(
        *arguments, input=json.dumps(manifest(name, **spec)), namespace=namespace, check=False
    ).stderr


@pytest.fixture(scope="module")
def namespaces(control_plane):
    """Has a namespace under each policy, with a job that is older than the policy, and one under none."""
    install_crd(control_plane)
    namespaces = {name: control_plane.new_namespace() for name in (*POLICIES, "free")}
    for name, limits in POLICIES.items():
        control_plane.apply(manifest("old", suspend=True, **OLD), namespaces[name])
        policy = {
            "enabled": True,
            "images": ["registry.example.com/ml/*", "one.example.com/worker", "*.example.org/a"],
            **limits,
        }
        selector = {"matchLabels": {"kubernetes.io/metadata.name": namespaces[name]}}
        scope = {"watchNamespaces": [namespaces[name]]} if name == "strict" else {}
        values = {"admissionPolicy": policy | ({} if scope else {"namespaceSelector": selector}), **scope}
        objects = rendered(values | {"worker": {"profiles": {"h100": {}}}}, release=name)
        for kind in ("ValidatingAdmissionPolicy", "ValidatingAdmissionPolicyBinding"):
            control_plane.apply(objects[kind])
    for name in POLICIES:
        wait_for(lambda name=name: answer_to(control_plane, namespaces[name], **OLD), "the policy to apply")
    yield namespaces
    kinds = "validatingadmissionpolicybindings,validatingadmissionpolicies"
    control_plane.kubectl("delete", kinds, *(f"{name}-finetune-operator" for name in POLICIES))
    for namespace in namespaces.values():
        control_plane.delete_namespace(namespace)


def template_with(role="workers", **spec):
    return {role: {"podTemplate": {"spec": spec}}}


def driven_by(**agent):
    return {"method": "grpo", "grpo": {"agent": agent}}


@pytest.mark.parametrize(
    ("policy", "spec", "refusal"),
    [
        ("strict", {"workers": {"nodes": 5}}, "workers.nodes may be at most 4"),
        ("strict", {"workers": {"podTemplate": TEMPLATE}}, "set workers.profile to one of: h100"),
        ("strict", {"model": {"trustRemoteCode": True}}, "model.trustRemoteCode is not allowed"),
        ("strict", GRPO, "runs the job's own code"),
        ("strict", {"code": {"path": "shop"}}, "code.path and code.requirements run"),
        ("strict", {"code": {"requirements": ["jiwer"]}}, "code.path and code.requirements run"),
        ("strict", scored_by(source="metric = int"), "a metric with source or entrypoint"),
        ("strict", scored_by(entrypoint="os:getpid"), "a metric with source or entrypoint"),
        ("images", {"workers": {"image": "registry.example.com/ml-other/x"}}, "have to come from"),
        ("images", {"workers": {"image": "one.example.com/worker-other"}}, "have to come from"),
        ("images", {"workers": {"image": "other.example.com/b.example.org/a"}}, "have to come from"),
        ("images", {"workers": {"image": "finetune-worker:5000/x"}}, "have to come from"),
        ("images", template_with(containers=[{"name": "worker", "image": "other/x"}]), "have to come from"),
        ("images", template_with(initContainers=[{"name": "a", "image": "other/x"}]), "have to come from"),
        ("images", template_with(volumes=[{"name": "a", "image": {"reference": "other/x"}}]), "have to come from"),
        ("strict", {"workers": {"nodes": 2}, "rollouts": {"replicas": 3}}, "at most 4 together"),
        ("strict", {"rollouts": {"podTemplate": TEMPLATE}}, "rollouts.podTemplate is not allowed"),
        ("strict", driven_by(source="episode = int"), "grpo.agent with source or entrypoint"),
        ("strict", driven_by(entrypoint="os:getpid"), "grpo.agent with source or entrypoint"),
        ("strict", {**GRPO, "grpo": GRPO["grpo"] | {"agent": {"external": True}}}, "grpo.rewards runs"),
        ("images", {"workers": {"image": "vllm/vllm-openai:v1"}}, "workers.image and"),
        ("images", {"rollouts": {"image": "vllm/vllm-openai-other"}}, "rollouts.image and"),
        ("images", template_with("rollouts", containers=[{"name": "vllm", "image": "other/x"}]), "rollouts.image and"),
        ("images", template_with("rollouts", initContainers=[{"name": "a", "image": "other/x"}]), "rollouts.image and"),
        (
            "images",
            template_with("rollouts", volumes=[{"name": "a", "image": {"reference": "x"}}]),
            "rollouts.image and",
        ),
    ],
)
def test_it_refuses_by_name(control_plane, namespaces, policy, spec, refusal):
    assert refusal in answer_to(control_plane, namespaces[policy], **spec)


@pytest.mark.parametrize(
    ("policy", "spec"),
    [
        ("strict", {}),
        ("strict", scored_by()),
        ("strict", {"workers": {"nodes": 4, "profile": "h100", "image": "finetune-worker:7"}}),
        ("images", {"workers": {"image": f"one.example.com/worker:1@sha256:{'a' * 64}", "nodes": 100}, **GRPO}),
        ("images", template_with(containers=[{"name": "worker"}, {"name": "a", "image": "registry.example.com/ml/a"}])),
        ("images", {"workers": {"image": "b.example.org/a:1"}}),
        ("strict", {**driven_by(external=True), "rollouts": {"replicas": 3, "image": "vllm/vllm-openai:v1"}}),
        ("free", OLD),
    ],
)
def test_it_admits_the_rest(control_plane, namespaces, policy, spec):
    assert answer_to(control_plane, namespaces[policy], **spec) == ""


def test_a_job_from_before_the_policy_can_be_edited_but_gets_no_more(control_plane, namespaces):
    def answer(**workers):
        return answer_to(control_plane, namespaces["strict"], "old", **OLD | {"workers": OLD["workers"] | workers})

    assert answer(nodes=8) == ""
    assert "at most 4" in answer(nodes=10)
    assert "have to come from" in answer(image="other/x:2")


def test_a_job_from_before_the_policy_gets_no_more_through_its_rollouts_or_an_agent(control_plane, namespaces):
    def answer(**changes):
        return answer_to(control_plane, namespaces["strict"], "old", **merge(OLD, changes))

    assert answer(rollouts={"replicas": 1}) == answer(rollouts={"replicas": 3}, workers={"nodes": 8}) == ""
    assert "at most 4 together" in answer(rollouts={"replicas": 3})
    assert "rollouts.image and" in answer(rollouts={"image": OLD["workers"]["image"]})
    assert "rollouts.podTemplate is not allowed" in answer(rollouts={"podTemplate": {"spec": {"hostPID": True}}})
    assert "grpo.agent with source" in answer(grpo={"agent": {"entrypoint": "shop:episode"}})


def test_a_policy_that_limits_nothing_is_refused():
    assert "limits nothing" in helm_template({"admissionPolicy": {"enabled": True}}, check=False).stderr
