"""The first process of one node, in namespaces of its own: containerd and a kubelet. Argument: the node's name."""

import json
import os
import socket
import sys
from pathlib import Path

from tests.support.cluster.jail import filesystem, layout
from tests.support.cluster.jail.identity import refuse_to_run_outside_the_jail
from tests.support.cluster.jail.syscalls import MS_REC, MS_SHARED, mount
from tests.support.cluster.processes import Servers, run

_CONTAINERD_SOCKET = Path("/run/containerd/containerd.sock")
_CONTAINERD_CONFIG = """
version = 2

[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{pause_image}"
disable_cgroup = true
disable_apparmor = true
restrict_oom_score_adj = true
cni = {{bin_dir = "{runtime_tools}/usr/lib/cni", conf_dir = "{folder}/cni"}}

[plugins."io.containerd.grpc.v1.cri".containerd]
snapshotter = "{snapshotter}"
runtimes.runc = {{runtime_type = "io.containerd.runc.v2", base_runtime_spec = "{folder}/container.json"}}
"""


def main(node: layout.NodeLayout) -> None:
    refuse_to_run_outside_the_jail()
    servers = Servers(layout.STATE / node.name)
    servers.folder.mkdir()
    socket.sethostname(node.name)
    _mount_private_folders()
    servers.wait_until(lambda: Path("/sys/class/net/eth0").exists(), "the supervisor to connect the node")
    _configure_network(node, servers.folder)
    _start_containerd(servers)
    _start_kubelet(node, servers)
    while True:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)
        servers.raise_if_any_exited()
        os.wait()  # containerd's shims detach themselves, and so are this process's to reap.


def _mount_private_folders() -> None:
    for folder in ("/run", "/var/lib", "/var/log"):
        mount("tmpfs", Path(folder), "tmpfs", options="mode=755")
    mount("sysfs", Path("/sys"), "sysfs")  # Anew, to show this node's network devices.
    filesystem.mount_read_only_cgroups()
    mount("none", Path("/"), flags=MS_REC | MS_SHARED)


def _configure_network(node: layout.NodeLayout, folder: Path) -> None:
    run("ip", "link", "set", "lo", "up")
    run("ip", "address", "add", f"{node.address}/24", "dev", "eth0")
    run("ip", "link", "set", "eth0", "up")
    run("ip", "route", "add", "default", "via", layout.GATEWAY)
    addresses = {"type": "host-local", "subnet": node.pod_network, "routes": [{"dst": "0.0.0.0/0"}]}
    bridge = {"type": "bridge", "bridge": "pods", "isGateway": True, "ipam": addresses}
    (folder / "cni").mkdir()
    (folder / "cni/pods.conflist").write_text(json.dumps({"cniVersion": "0.4.0", "name": "pods", "plugins": [bridge]}))


def _start_containerd(servers: Servers) -> None:
    # Overlays in memory need a recent kernel, so the tiny stand-ins get plain copies.
    snapshotter = "overlayfs" if layout.BUILT_IMAGES.exists() else "native"
    (servers.folder / "container.json").write_text(_container_defaults())
    (servers.folder / "containerd.toml").write_text(
        _CONTAINERD_CONFIG.format(
            pause_image=layout.PAUSE_IMAGE,
            runtime_tools=layout.RUNTIME_TOOLS,
            folder=servers.folder,
            snapshotter=snapshotter,
        )
    )
    servers.start("containerd", ["containerd", "--config=containerd.toml"])
    servers.wait_until(_CONTAINERD_SOCKET.exists, "containerd")
    for image in [*layout.IMAGES.iterdir(), *layout.BUILT_IMAGES.glob("*.tar")]:
        run("ctr", "--namespace=k8s.io", "images", "import", f"--snapshotter={snapshotter}", image)


def _container_defaults() -> str:
    """containerd's own defaults. Stand-ins get the borrowed folder too, which spares every pod a hostPath volume."""
    spec = json.loads(run("ctr", "oci", "spec").stdout)
    if not layout.BUILT_IMAGES.exists():
        folder = str(layout.BORROWED)
        spec["mounts"].append({"type": "bind", "source": folder, "destination": folder, "options": ["rbind", "ro"]})
    del spec["process"]["rlimits"]  # 1024 open files, a limit that pods do not usually have.
    return json.dumps(spec)


def _start_kubelet(node: layout.NodeLayout, servers: Servers) -> None:
    config = {
        "apiVersion": "kubelet.config.k8s.io/v1beta1",
        "kind": "KubeletConfiguration",
        "containerRuntimeEndpoint": f"unix://{_CONTAINERD_SOCKET}",
        "address": node.address,
        "healthzPort": 0,
        "nodeLeaseDurationSeconds": 16,  # Renewed every 4 s, well within the controller's shortened grace period.
        "volumePluginDir": "/var/lib/kubelet/volume-plugins",
        # Only the jail can reach it.
        "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
        "authorization": {"mode": "AlwaysAllow"},
        # The jail has no writable cgroups, no iptables and no DNS.
        "featureGates": {"KubeletInUserNamespace": True},
        "cgroupsPerQOS": False,
        "enforceNodeAllocatable": [],
        "makeIPTablesUtilChains": False,
        "resolvConf": "",
        # The state of the machine's swap and disks is no reason to stop, to evict a pod or to drop an image.
        "failSwapOn": False,
        "localStorageCapacityIsolation": False,
        "evictionHard": {"memory.available": "1Mi"},
        "imageGCHighThresholdPercent": 100,
    }
    (servers.folder / "kubelet.json").write_text(json.dumps(config))
    flags = ("--config=kubelet.json", f"--kubeconfig={layout.KUBECONFIG}", f"--node-ip={node.address}")
    servers.start("kubelet", [layout.KUBERNETES_TOOLS / "bin/kubelet", *flags])


if __name__ == "__main__":
    main(layout.NODES[sys.argv[1]])
