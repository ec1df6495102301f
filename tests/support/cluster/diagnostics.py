"""What to read when a test on a cluster has failed."""

from tests.support.cluster.client import Cluster

_LOG_LINES = 100


def describe_namespace(cluster: Cluster, namespace: str) -> str:
    """The namespace's pods, job statuses, events and logs. A cluster that does not answer raises nothing here."""

    def output_of(*args: str) -> str:
        result = cluster.kubectl("--request-timeout=10s", *args, namespace=namespace, check=False)
        return f"$ kubectl {' '.join(args)}\n{result.stdout}{result.stderr}"

    pods = cluster.kubectl("--request-timeout=10s", "get", "pods", "--output=name", namespace=namespace, check=False)
    return "\n".join(
        [
            output_of("get", "pods,persistentvolumeclaims", "--output=wide"),
            output_of("get", "finetunejobs", "--output=jsonpath={.items[*].status}"),
            output_of("events"),
            *(output_of("logs", pod, "--all-containers", f"--tail={_LOG_LINES}") for pod in pods.stdout.split()),
        ]
    )
