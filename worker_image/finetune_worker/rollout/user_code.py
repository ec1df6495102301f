"""Sets a node up for the user's functions, with a copy of their code and an environment that has their requirements."""

import logging
import os
import shutil
import site
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from filelock import FileLock

from finetune_api.base import digest_of
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import InvalidCode, RequirementsUnavailable, StorageUnavailable
from finetune_worker.common.launch import Launch
from finetune_worker.common.processes import die_with_parent
from finetune_worker.run.code_files import FOLDER, CodeFiles
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)

_REASON_LINES = 6


@dataclass(frozen=True)
class UserCode:
    # The node's copy of code.path.
    folder: Path | None = None
    # The virtual environment that has code.requirements, and sees the worker's own packages behind them.
    environment: Path | None = None

    @property
    def python(self) -> str:
        return str(self.environment / "bin/python") if self.environment else sys.executable

    @property
    def variables(self) -> dict[str, str]:
        """The environment variables for a process that runs the user's code."""
        if not self.environment:
            return dict(os.environ)
        return {**os.environ, "PATH": os.pathsep.join([str(self.environment / "bin"), *os.get_exec_path()])}

    def start(
        self, module: str, kind: str, connection: Connection | socket.socket, variables: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        """Runs a module of the worker's that loads the user's functions. What they print goes to the rank's log."""
        return subprocess.Popen(
            [self.python, "-P", "-u", "-m", module, kind, str(connection.fileno()), str(self.folder or "")],
            stdin=subprocess.DEVNULL,
            stdout=sys.stderr,
            pass_fds=[connection.fileno()],
            start_new_session=True,
            # The order of a set of strings would differ between attempts.
            env={"PYTHONHASHSEED": "0", **self.variables, **(variables or {})},
        )

    @classmethod
    def set_up(cls, launch: Launch, store: Store, fingerprint: str | None, has_trained: bool) -> "UserCode":
        """Every rank calls this. One rank of a node does the work, and later attempts on the node find it done."""
        if not (code := launch.spec.code):
            return cls()
        # A pod's cache may be a claim that other jobs and images share, but its temporary folder is its own.
        root = launch.node_config.cache if launch.node_config.single_host else Path(tempfile.gettempdir())
        root = root.absolute() / f"user-code-{digest_of({'files': fingerprint, 'requirements': code.requirements})}"
        made = cls(root / "code" if fingerprint else None, root / "environment" if code.requirements else None)
        with heartbeat.during(None), FileLock(root / "lock"):
            if made.folder and fingerprint:
                _once(made.folder, "copying code.path", partial(_copy, store, fingerprint))
            if made.environment:
                install = partial(made._install, code.requirements, has_trained)
                _once(made.environment, "installing code.requirements", install)
        return made

    def _install(self, requirements: list[str], has_trained: bool, environment: Path) -> None:
        log.info("Installing %s.", ", ".join(requirements))
        venv.create(environment, symlinks=True)
        packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(environment)}))
        # pip then installs only what the worker lacks or has in another version, and never changes the worker's own.
        own = [*site.getsitepackages(), *filter(None, sys.path)]
        (packages / "worker.pth").write_text("\n".join(dict.fromkeys(filter(os.path.isdir, own))), encoding="utf-8")
        options = ("--no-input", "--disable-pip-version-check", "--progress-bar=off", "--no-warn-script-location")
        lines = []
        with subprocess.Popen(
            [self.python, "-P", "-m", "pip", "install", *options, "--", *requirements],
            cwd=self.folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            preexec_fn=die_with_parent,
        ) as pip:
            for line in pip.stdout or ():
                lines.append(line.rstrip())
                heartbeat.beat()
        if pip.returncode:
            log.warning("pip has failed:\n%s", "\n".join(lines))
            # What could be installed for the earlier steps is more likely out of reach than wrong.
            error = RequirementsUnavailable if has_trained else InvalidCode
            raise error(f"code.requirements could not be installed. pip says: {_reason(lines)}")


def _once(folder: Path, activity: str, fill: Callable[[Path], None]) -> None:
    done = folder.with_suffix(".done")
    if not done.exists():
        shutil.rmtree(folder, ignore_errors=True)
        with heartbeat.during(activity):
            fill(folder)
        done.touch()


def _copy(store: Store, fingerprint: str, folder: Path) -> None:
    if not (files := CodeFiles.from_run(store, fingerprint)):
        raise StorageUnavailable(f"{store.uri(FOLDER)} has changed since the attempt began. The next one repairs it.")
    for name, content in files.contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        # A bucket has no modes, so a script is known by its first line.
        (folder / name).chmod(0o755 if content.startswith(b"#!") else 0o644)


def _reason(lines: list[str]) -> str:
    """Returns pip's errors, after its last complaint about the network, which is then their cause."""
    retries = [line for line in lines if "connection broken" in line][-1:]
    errors = [line for line in lines if "error:" in line.lower()] or list(filter(None, lines))
    return " ".join(line.strip()[:300] for line in dict.fromkeys([*retries, *errors[-_REASON_LINES:]]))
