"""kubectl and helm, bound to one cluster and kept away from the user's own configuration."""

import json
import os
import secrets
from pathlib import Path
from subprocess import CompletedProcess
from typing import Any

from tests.support.cluster.processes import run
from tests.support.waiting import wait_for


class Cluster:
    """A cluster's API. `namespace=None` means the kubeconfig's namespace, or an object that has none."""

    def __init__(self, kubeconfig: Path, tools: Path, scratch: Path) -> None:
        self.kubeconfig = kubeconfig
        self.namespaces: list[str] = []  # Made by new_namespace and not yet deleted, oldest first.
        self._bin = tools / "bin"
        self._scratch = scratch

    def kubectl(
        self,
        *args: str | Path,
        input: str | None = None,
        check: bool = True,
        namespace: str | None = None,
        **options: Any,
    ) -> CompletedProcess[str]:
        """Run kubectl. Further options, such as `stdout`, are those of `subprocess.run`."""
        return self._run("kubectl", args, namespace, input=input, check=check, **options)

    def helm(
        self, *args: str | Path, input: str | None = None, check: bool = True, namespace: str | None = None
    ) -> CompletedProcess[str]:
        return self._run("helm", args, namespace, input=input, check=check)

    def get(
        self, kind: str, name: str | None = None, namespace: str | None = None, selector: str | None = None
    ) -> dict[str, Any]:
        """The named object, or without a name a list object, whose `items` are those that match."""
        filters = ([name] if name else []) + ([f"--selector={selector}"] if selector else [])
        return dict(json.loads(self.kubectl("get", kind, *filters, "--output=json", namespace=namespace).stdout))

    def apply(self, obj: dict[str, Any], namespace: str | None = None) -> dict[str, Any]:
        """Apply an object, and return it as the server stored it."""
        applied = self.kubectl("apply", "--filename=-", "--output=json", input=json.dumps(obj), namespace=namespace)
        return dict(json.loads(applied.stdout))

    def evict(self, pod: str, namespace: str) -> None:
        """Evict the named pod through the eviction API, as `kubectl drain` does."""
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod, "namespace": namespace}}
        url = f"/api/v1/namespaces/{namespace}/pods/{pod}/eviction"
        self.kubectl("create", f"--raw={url}", "--filename=-", input=json.dumps(eviction))

    def new_namespace(self) -> str:
        name = f"finetune-test-{secrets.token_hex(4)}"
        self.kubectl("create", "namespace", name)
        self.namespaces.append(name)
        # Pods are refused until the account exists.
        wait_for(lambda: self.get("serviceaccounts", namespace=name)["items"], f"the service account of {name}")
        return name

    def delete_namespace(self, name: str) -> None:
        """Begin to delete a namespace, so that its pods stop competing with later tests."""
        self.kubectl("delete", "namespace", name, "--wait=false", "--ignore-not-found")
        self.namespaces.remove(name)

    def _run(
        self, program: str, args: tuple[str | Path, ...], namespace: str | None, **options: Any
    ) -> CompletedProcess[str]:
        scope = [f"--namespace={namespace}"] if namespace else []
        return run(self._bin / program, *scope, *args, env=self._environment(), **options)

    def _environment(self) -> dict[str, str]:
        # HOME and the rest are kept for the credential plugin of an existing cluster.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(("KUBE", "HELM_"))}
        return inherited | {
            "KUBECONFIG": str(self.kubeconfig),
            "KUBECACHEDIR": str(self._scratch / "kubectl-cache"),
            "KUBERC": "off",
            "HELM_CACHE_HOME": str(self._scratch / "helm-cache"),
            "HELM_CONFIG_HOME": str(self._scratch / "helm-config"),
            "HELM_DATA_HOME": str(self._scratch / "helm-data"),
        }
