"""A cluster whose nodes really run pods: the jail's, or one that the user names."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tests.support.cluster import checkout
from tests.support.cluster.claim import Claim
from tests.support.cluster.client import Cluster
from tests.support.waiting import wait_for

if TYPE_CHECKING:
    from tests.support.cluster.jail.handle import Jail

OPERATOR_RELEASE = "finetune-operator"


@dataclass(frozen=True)
class Provisions:
    """What a cluster offers to the tests' pods."""

    operator_image: str
    worker_image: str
    storage_class: str | None  # None: the cluster's default.
    jail: "Jail | None" = None  # Only the jail's nodes and processes can be disturbed.


class RealCluster(Cluster):
    # Fixed, because the CRD outlives a release and Helm adopts it only under the same name and namespace.
    operator_namespace = "finetune-test-operator"

    def __init__(self, kubeconfig: Path, tools: Path, scratch: Path, provisions: Provisions) -> None:
        super().__init__(kubeconfig, tools, scratch)
        self.operator_image = provisions.operator_image
        self.worker_image = provisions.worker_image
        self.storage_class = provisions.storage_class
        self.jail = provisions.jail
        self.nodes = {node.name: node for node in self.jail.nodes} if self.jail else {}
        self.has_operator = False

    def install_operator(self, *helm_args: str) -> None:
        """Install or upgrade the chart with this cluster's images, and wait for the operator's pod."""
        self.has_operator = True  # Even a failed installation leaves something to show and to remove.
        self.helm(
            *("upgrade", "--install", OPERATOR_RELEASE, checkout.CHART),
            *("--create-namespace", "--wait", "--timeout=180s"),
            _image_values("image", self.operator_image),
            _image_values("worker.image", self.worker_image),
            *helm_args,
            namespace=self.operator_namespace,
        )

    @property
    def operator_pods(self) -> list[dict]:
        pods = self.get("pods", namespace=self.operator_namespace)["items"]
        return [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]

    @property
    def leading_operator(self) -> str | None:
        """None between a leader's leaving and the next one's taking over."""
        return self.get("lease", OPERATOR_RELEASE, self.operator_namespace)["spec"].get("holderIdentity")

    def kill_leading_operator(self) -> None:
        assert self.jail
        leader = wait_for(lambda: (name := self.leading_operator) and self.jail.processes_of(name) and name, "a leader")
        for process in self.jail.processes_of(leader):
            process.kill()
        # The pod is replaced, since the kubelet would back off longer and longer before restarting it.
        self.kubectl("delete", "pod", leader, "--force", namespace=self.operator_namespace)

    def wait_for_operator(self) -> None:
        self.kubectl("rollout", "status", "deployment", "--timeout=180s", namespace=self.operator_namespace)

    def move_operator_off(self, node: str) -> None:
        """So that the node can be disturbed without it."""
        self.kubectl("cordon", node)
        on_the_node = f"--field-selector=spec.nodeName={node}"
        self.kubectl("delete", "pods", on_the_node, namespace=self.operator_namespace)
        self.wait_for_operator()
        wait_for(lambda: self.leading_operator in {pod["metadata"]["name"] for pod in self.operator_pods}, "a leader")
        self.kubectl("uncordon", node)

    def claim(self, namespace: str, storage_class: str | None = None) -> Claim:
        return Claim(self, namespace, self.operator_image, storage_class or self.storage_class)

    def remove_test_objects(self) -> None:
        """Leave a cluster that outlives the tests as it was found, but for the CRD."""
        for namespace in list(self.namespaces):
            self.delete_namespace(namespace)
        if self.has_operator:
            self.helm("uninstall", OPERATOR_RELEASE, "--ignore-not-found", namespace=self.operator_namespace)
            self.kubectl("delete", "clusterroles", f"--selector=app.kubernetes.io/instance={OPERATOR_RELEASE}")
            self.kubectl("delete", "namespace", self.operator_namespace, "--ignore-not-found")


def _image_values(key: str, image: str) -> str:
    has_tag = ":" in image.rpartition("/")[2]  # An earlier colon belongs to the registry's port.
    repository, tag = image.rsplit(":", 1) if has_tag else (image, "latest")
    return f"--set-string={key}.repository={repository},{key}.tag={tag}"
