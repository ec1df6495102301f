"""The jail as seen from outside: starting it, disturbing its nodes and ending it."""

import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from tests.support.cluster import install
from tests.support.cluster.control_plane import LOOPBACK, write_kubeconfig
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.program import JailedProgram


@dataclass(frozen=True)
class Node:
    """One of the jail's nodes. Each disturbance lasts for a `with` block, so that later tests find a whole cluster."""

    name: str
    _request: Callable[[dict[str, str]], object]

    def disconnected(self) -> AbstractContextManager[None]:
        """Its pods run on and still see their claims, but no packet gets in or out."""
        return self._disturbed("disconnect", undo="reconnect")

    def frozen(self) -> AbstractContextManager[None]:
        """Its kubelet, runtime and pods stand still, while their connections stay open."""
        return self._disturbed("freeze", undo="thaw")

    @contextmanager
    def _disturbed(self, action: str, undo: str) -> Iterator[None]:
        self._request({"node": self.name, "action": action})
        try:
            yield
        finally:
            self._request({"node": self.name, "action": undo})


class Jail:
    """A running jail whose nodes are ready. Its kubeconfig names a port on the machine's loopback address."""

    def __init__(self, scratch: Path, built_images: Path | None = None) -> None:
        """With a folder of image archives, the nodes have those instead of the stand-ins, and lend pods nothing."""
        self.kubeconfig = scratch / "kubeconfig"
        folders = {layout.KUBERNETES_TOOLS: install.kubernetes_tools(), layout.RUNTIME_TOOLS: install.runtime_tools()}
        if built_images:
            folders[layout.BUILT_IMAGES] = built_images
        with socket.create_server((LOOPBACK, 0)) as listener:
            server = f"https://{LOOPBACK}:{listener.getsockname()[1]}"
            self._supervisor = JailedProgram(
                "tests.support.cluster.jail.supervisor", folders, [listener.fileno()], scratch / "jail.log"
            )
        self.nodes = [Node(name, self._supervisor.request) for name in layout.NODES]
        credentials = self._supervisor.first_reply
        write_kubeconfig(self.kubeconfig, server, credentials["certificate"], credentials["token"])

    @contextmanager
    def api_server_down(self) -> Iterator[None]:
        self._supervisor.request({"action": "kill the API server"})
        try:
            yield
        finally:
            self._supervisor.request({"action": "start the API server"})

    def processes_of(self, pod: str) -> list[psutil.Process]:
        """From outside, where even a container's first process takes SIGKILL."""
        found = []
        for process in psutil.Process(self._supervisor.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if process.environ().get("HOSTNAME") == pod else []
        return found

    def close(self) -> None:
        self._supervisor.close()
