"""The jail's first process: starts the cluster, then serves the handle's requests until its input closes.

Requests and replies are lines of JSON. Argument: the descriptor of the socket on which to offer the API.
"""

import json
import signal
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from tests.support.cluster.client import Cluster
from tests.support.cluster.control_plane import ControlPlane
from tests.support.cluster.errors import ClusterUnavailableError
from tests.support.cluster.jail import images, layout
from tests.support.cluster.jail.identity import refuse_to_run_outside_the_jail
from tests.support.cluster.jail.relay import relay_in_background
from tests.support.cluster.jail.volumes import offer_volumes
from tests.support.cluster.processes import Servers, run

_BRIDGE = "nodes"


def main(listener: socket.socket) -> None:
    refuse_to_run_outside_the_jail()
    servers = Servers(layout.STATE)
    _create_network()
    images.write_images()
    plane = ControlPlane(layout.KUBERNETES_TOOLS, servers, layout.API_ADDRESS, layout.API_PORT)
    plane.start(["--node-monitor-grace-period=20s"])
    cluster = Cluster(plane.kubeconfig, layout.KUBERNETES_TOOLS, layout.STATE)
    offer_volumes(cluster)
    node_pids = {name: _start_node(node, servers) for name, node in layout.NODES.items()}
    timeout = 600 if layout.BUILT_IMAGES.exists() else 120  # Each node unpacks gigabytes first.
    servers.wait_until(lambda: _count_schedulable_nodes(cluster) == len(layout.NODES), "the nodes to be ready", timeout)
    relay_in_background(listener, (layout.API_ADDRESS, layout.API_PORT))
    _reply({"certificate": plane.certificate, "token": plane.token})
    for line in sys.stdin:
        match json.loads(line):
            case {"node": node, "action": action}:
                _disturb(node, node_pids[node], action)
            case {"action": "kill the API server"}:
                plane.kill_api_server()
            case {"action": "start the API server"}:
                plane.start_api_server()
        _reply({})


def _reply(message: dict[str, Any]) -> None:
    print(json.dumps(message), flush=True)


def _create_network() -> None:
    run("ip", "link", "set", "lo", "up")
    run("ip", "link", "add", _BRIDGE, "address", "02:00:00:00:00:01", "up", "type", "bridge")
    run("ip", "address", "add", f"{layout.GATEWAY}/24", "dev", _BRIDGE)
    run("ip", "address", "add", f"{layout.API_ADDRESS}/32", "dev", _BRIDGE)
    Path("/proc/sys/net/ipv4/ip_forward").write_text("1")  # The jail's own network namespace, not the machine's.


def _start_node(node: layout.NodeLayout, servers: Servers) -> int:
    namespaces = ("--mount", "--net", "--uts", "--ipc", "--pid", "--fork", "--kill-child", "--mount-proc")
    program = (sys.executable, "-m", "tests.support.cluster.jail.node", node.name)
    pid = servers.start(node.name, ["unshare", *namespaces, *program])
    servers.wait_until(lambda: not Path(f"/proc/{pid}/ns/net").samefile("/proc/self/ns/net"), f"{node.name}'s network")
    run("ip", "link", "add", node.name, "type", "veth", "peer", "name", "eth0", "netns", str(pid))
    run("ip", "link", "set", node.name, "master", _BRIDGE, "up")
    run("ip", "route", "add", node.pod_network, "via", node.address)
    return pid


def _count_schedulable_nodes(cluster: Cluster) -> int:
    return sum(
        any((each["type"], each["status"]) == ("Ready", "True") for each in node["status"].get("conditions", []))
        for node in cluster.get("nodes")["items"]
        if not node["spec"].get("taints")
    )


def _disturb(node: str, pid: int, action: str) -> None:
    match action:
        case "disconnect":
            run("ip", "link", "set", node, "nomaster")
        case "reconnect":
            run("ip", "link", "set", node, "master", _BRIDGE)
        case "freeze":
            _signal_everything_on_node(pid, signal.SIGSTOP)
        case "thaw":
            _signal_everything_on_node(pid, signal.SIGCONT)


def _signal_everything_on_node(pid: int, number: signal.Signals) -> None:
    (first_process,) = psutil.Process(pid).children()  # Left running, or unshare would stop itself in sympathy.
    for process in first_process.children(recursive=True):
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


if __name__ == "__main__":
    try:
        main(socket.socket(fileno=int(sys.argv[1])))
    except ClusterUnavailableError as error:
        sys.exit(str(error))
