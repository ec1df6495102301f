"""Runs a service's programs in a pod of the jail, which gives them a network and a service account of their own."""

from tests.support.cluster.pods import restricted_pod


def start_service(cluster, namespace, claim, name, commands, port):
    """Starts a container for each command, as a cluster administrator, and waits until the port is open."""
    cluster.kubectl(
        "create", "clusterrolebinding", name, "--clusterrole=cluster-admin", f"--serviceaccount={namespace}:default"
    )
    pod = restricted_pod(name, cluster.operator_image, [], claim.name)
    (template,) = pod["spec"]["containers"]
    probe = {"tcpSocket": {"port": port}, "periodSeconds": 1}
    pod["spec"]["containers"] = [
        template | {"name": container, "command": command, "readinessProbe": probe}
        for container, command in commands.items()
    ]
    cluster.apply(pod, namespace)
    cluster.kubectl("wait", f"pod/{name}", "--for=condition=Ready", "--timeout=120s", namespace=namespace)
