"""Running commands, and servers that never outlive whoever started them."""

import ctypes
import signal
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tests.support.cluster.errors import ClusterUnavailableError, CommandError
from tests.support.waiting import wait_for

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent ends, which covers a parent that got SIGKILL."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def run(*command: str | Path, check: bool = True, **options: Any) -> subprocess.CompletedProcess[str]:
    """Run a command to its end, capturing its output as text. The options are those of `subprocess.run`."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    if options.get("input") is None:
        options.setdefault("stdin", subprocess.DEVNULL)
    result = subprocess.run(command, text=True, errors="replace", check=False, **options)
    if check and result.returncode:
        raise CommandError(result.returncode, command, result.stdout, result.stderr)
    return result


def last_lines(log: Path, count: int = 20) -> str:
    return "\n".join(log.read_text(errors="replace").splitlines()[-count:])


class Servers:
    """Long-running processes that work in one folder, where each has a log."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, name: str, command: Sequence[str | Path]) -> int:
        """Start a server and return its process id."""
        with self._log(name).open("wb") as log:
            self._processes[name] = subprocess.Popen(
                command,
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for pytest, whose teardown still needs the servers.
                preexec_fn=die_with_parent,
            )
        return self._processes[name].pid

    def wait_until(self, condition: Callable[[], object], what: str, timeout: float = 120) -> None:
        """Wait for a step of start-up, giving up as soon as any server has exited."""

        def holds_while_all_run() -> object:
            self.raise_if_any_exited()
            return condition()

        try:
            wait_for(holds_while_all_run, what, timeout)
        except TimeoutError as error:
            logs = "\n".join(f"--- {name}\n{last_lines(self._log(name), 8)}" for name in self._processes)
            raise ClusterUnavailableError(f"{error}\n{logs}") from None

    def raise_if_any_exited(self) -> None:
        for name, process in self._processes.items():
            if process.poll() is not None:
                raise ClusterUnavailableError(f"{name} exited:\n{last_lines(self._log(name))}")

    def kill(self, name: str) -> None:
        process = self._processes.pop(name)
        process.kill()
        process.wait()

    def stop(self) -> None:
        # Their state is thrown away, so a graceful stop would only be slower.
        for process in reversed(self._processes.values()):
            process.kill()
            process.wait()

    def _log(self, name: str) -> Path:
        return self.folder / f"{name}.log"
