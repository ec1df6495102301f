"""The ways in which a test cluster lets a test down."""

import shlex
import subprocess


class ClusterUnavailableError(Exception):
    """The cluster cannot start on this machine. The message says why."""


class CommandError(subprocess.CalledProcessError):
    """A failed command, whose message includes what it printed."""

    def __str__(self) -> str:
        return f"`{shlex.join(map(str, self.cmd))}` exited with {self.returncode}:\n{self.stderr or self.output}"
