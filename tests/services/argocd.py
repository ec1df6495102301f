"""Argo CD's application controller and repository server in a pod, and a Git repository on that pod's claim."""

import json

from tests.services.service_pod import start_service
from tests.support.cluster import install
from tests.support.cluster.checkout import CHART, ROOT
from tests.support.cluster.pods import CLAIM_MOUNT
from tests.support.jobs import wait_until_served
from tests.support.waiting import wait_for

NAMESPACE = "argocd"
REPOSITORY = f"{CLAIM_MOUNT}/platform"
_PACKAGES = ("argocd-cli==3.4.3", "redis-server==8.8.0", "kustomize==5.8.1", "kubernetes-helm==4.2.0")
_SETTINGS = {
    # Argo CD 2 marked its objects with this label, which a pod could inherit. Argo CD 3 uses an annotation by default.
    "application.resourceTrackingMethod": "label",
    # As in Argo CD's own manifests. A change of a status then counts only if it changes the object's health.
    "resource.customizations.ignoreResourceUpdates.all": "jsonPointers: [/status]",
}


def tools():
    return install.conda_tools("argocd", *_PACKAGES)


def _definition(kind):
    """conda-forge's package comes without Argo CD's CRDs, and the controller needs no schema."""
    plural, schema = f"{kind.lower()}s", {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.argoproj.io"},
        "spec": {
            "group": "argoproj.io",
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": "v1alpha1", "served": True, "storage": True, "schema": {"openAPIV3Schema": schema}}],
        },
    }


def _program(name, *flags):
    """All of Argo CD's programs are one file, which a variable tells what to be."""
    variables = (
        f"PATH={CLAIM_MOUNT}/tools/bin:/usr/bin:/bin",
        "ARGOCD_GPG_ENABLED=false",
        f"ARGOCD_BINARY_NAME={name}",
    )
    return ["env", *variables, "argocd", "--redis=127.0.0.1:6379", "--logformat=text", *flags]


class ArgoCD:
    """Its repository starts with this checkout's chart and GitOps examples, at their paths."""

    def __init__(self, cluster):
        self._cluster = cluster
        cluster.kubectl("create", "namespace", NAMESPACE)
        cluster.namespaces.append(NAMESPACE)
        self._configure()
        self.claim = cluster.claim(NAMESPACE)
        for folder in ("bin", "lib"):
            self.claim.put(tools() / folder, f"tools/{folder}")
        for folder in (CHART, ROOT / "examples/gitops"):
            self.put(folder, folder.relative_to(ROOT))
        self.git("init", "--initial-branch=main")
        commands = {
            "redis": [f"{CLAIM_MOUNT}/tools/bin/redis-server", "--bind", "127.0.0.1", "--save", ""],
            "repo-server": _program("argocd-repo-server", "--disable-tls"),
            "controller": _program(
                "argocd-application-controller",
                *("--repo-server=127.0.0.1:8081", "--repo-server-plaintext", "--persist-resource-health"),
            ),
        }
        start_service(cluster, NAMESPACE, self.claim, "argocd", commands, port=8081)

    def kubectl(self, *arguments):
        return self._cluster.kubectl(*arguments, namespace=NAMESPACE)

    def put(self, local, path):
        self.claim.put(local, f"platform/{path}")

    def git(self, *arguments):
        identity = ("-c", "user.name=Test", "-c", "user.email=test@example.com")
        return self.claim.execute("git", "-C", REPOSITORY, *identity, *arguments).stdout.strip()

    def commit(self):
        self.git("add", "--all")
        self.git("commit", "--allow-empty", "--message=Change the platform")
        self.revision = self.git("rev-parse", "HEAD")

    def refresh(self, application):
        """Has Argo CD look at Git now, as a webhook would."""
        self.kubectl("annotate", "--overwrite", "application", application, "argocd.argoproj.io/refresh=normal")

    def status_when(self, application, condition, timeout=150):
        """Waits until Argo CD has compared the newest commit and the application's status meets the condition."""
        status = {}

        def reached():
            nonlocal status
            found = self._cluster.get("application", application, NAMESPACE)
            status = found.get("status", {})
            return status.get("sync", {}).get("revision") == self.revision and condition(status)

        try:
            wait_for(reached, f"the application {application}", timeout, interval=1)
        except TimeoutError as error:
            raise TimeoutError(f"{error}, whose status is {json.dumps(status)}") from None
        return status

    def _configure(self):
        for kind in ("Application", "AppProject"):
            wait_until_served(self._cluster, self._cluster.apply(_definition(kind))["metadata"]["name"])
        anything = {
            "sourceRepos": ["*"],
            "destinations": [{"server": "*", "namespace": "*"}],
            "clusterResourceWhitelist": [{"group": "*", "kind": "*"}],
        }
        for version, kind, name, content in (
            ("v1", "ConfigMap", "argocd-cm", {"data": _SETTINGS}),
            ("v1", "Secret", "argocd-secret", {"stringData": {"server.secretkey": "not-a-secret"}}),
            ("argoproj.io/v1alpha1", "AppProject", "default", {"spec": anything}),
        ):
            metadata = {"name": name, "labels": {"app.kubernetes.io/part-of": "argocd"}}
            self._cluster.apply({"apiVersion": version, "kind": kind, "metadata": metadata, **content}, NAMESPACE)
