"""A Python module that runs as the first process of a new jail, seen from outside."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from tests.support.cluster import checkout
from tests.support.cluster.errors import ClusterUnavailableError, CommandError
from tests.support.cluster.jail.identity import IdMapping
from tests.support.cluster.processes import last_lines


class JailedProgram:
    """It answers each request with a line of JSON. The first, an empty one, lets it start."""

    def __init__(self, module: str, folders: Mapping[Path, Path], descriptors: Sequence[int], log: Path) -> None:
        """`folders` are lent read-only, by their paths in the jail. The open `descriptors` are the arguments."""
        self._log = log
        ids = IdMapping()
        lent = json.dumps({str(inside): str(outside) for inside, outside in folders.items()})
        with log.open("wb") as stderr:
            self._launcher = subprocess.Popen(
                [sys.executable, "-m", "tests.support.cluster.jail.launcher", lent, module, *map(str, descriptors)],
                cwd=checkout.ROOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                text=True,
                pass_fds=descriptors,
                start_new_session=True,
            )
        self.pid = self._launcher.pid
        try:
            self._read_reply()  # The namespaces exist.
            self._map_ids(ids)
            self.first_reply = self.request({})
        except BaseException:
            self.close()
            raise

    def request(self, message: dict[str, str]) -> Any:
        with suppress(BrokenPipeError):  # The missing reply gives the better error.
            print(json.dumps(message), file=self._launcher.stdin, flush=True)
        return self._read_reply()

    def close(self) -> None:
        with suppress(BrokenPipeError), self._launcher:  # Leaving the block closes the pipes and waits.
            self._launcher.kill()

    def _map_ids(self, ids: IdMapping) -> None:
        try:
            ids.apply_to(self.pid)
        except (OSError, CommandError) as error:
            raise ClusterUnavailableError(f"could not map the jail's user ids: {error}") from None

    def _read_reply(self) -> Any:
        assert self._launcher.stdout is not None
        if reply := self._launcher.stdout.readline():
            return json.loads(reply)
        raise ClusterUnavailableError(last_lines(self._log, 60) or "the jail ended without a word")
