"""The jail as seen from outside: starting it, disturbing its nodes and ending it."""

import json
import socket
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tests.support.cluster import checkout, install
from tests.support.cluster.control_plane import LOOPBACK, write_kubeconfig
from tests.support.cluster.errors import ClusterUnavailableError, CommandError
from tests.support.cluster.jail import layout
from tests.support.cluster.jail.identity import IdMapping
from tests.support.cluster.processes import last_lines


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

    def __init__(self, scratch: Path) -> None:
        self.kubeconfig = scratch / "kubeconfig"
        self.nodes = [Node(name, self._request) for name in layout.NODES]
        self._log = scratch / "jail.log"
        ids = IdMapping()
        tools = (install.kubernetes_tools(), install.runtime_tools())
        with socket.create_server((LOOPBACK, 0)) as listener, self._log.open("wb") as log:
            server = f"https://{LOOPBACK}:{listener.getsockname()[1]}"
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", "tests.support.cluster.jail.launcher", *tools, str(listener.fileno())],
                cwd=checkout.ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        try:
            self._read_reply()  # The namespaces exist.
            self._map_ids(ids)
            credentials = self._request({})
        except BaseException:
            self.close()
            raise
        write_kubeconfig(self.kubeconfig, server, credentials["certificate"], credentials["token"])

    @contextmanager
    def api_server_down(self) -> Iterator[None]:
        self._request({"action": "kill the API server"})
        try:
            yield
        finally:
            self._request({"action": "start the API server"})

    def processes_of(self, pod: str) -> list[psutil.Process]:
        """From outside, where even a container's first process takes SIGKILL."""
        found = []
        for process in psutil.Process(self._launcher.pid).children(recursive=True):
            with suppress(psutil.Error):
                found += [process] if process.environ().get("HOSTNAME") == pod else []
        return found

    def close(self) -> None:
        with suppress(BrokenPipeError), self._launcher:  # Leaving the block closes the pipes and waits.
            self._launcher.kill()

    def _map_ids(self, ids: IdMapping) -> None:
        try:
            ids.apply_to(self._launcher.pid)
        except (OSError, CommandError) as error:
            raise ClusterUnavailableError(f"could not map the jail's user ids: {error}") from None

    def _request(self, message: dict[str, str]) -> Any:
        with suppress(BrokenPipeError):  # The missing reply gives the better error.
            print(json.dumps(message), file=self._launcher.stdin, flush=True)
        return self._read_reply()

    def _read_reply(self) -> Any:
        assert self._launcher.stdout is not None
        if reply := self._launcher.stdout.readline():
            return json.loads(reply)
        raise ClusterUnavailableError(last_lines(self._log, 60) or "the jail ended without a word")
