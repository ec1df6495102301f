"""Files that a pod reads and writes for the client. An operation goes on through another pod if its own is lost."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from finetune_client.backend import Use
from finetune_client.cluster.session import PodSession
from finetune_client.errors import ConnectionLost
from finetune_client.transfer.files import Files, FilesError
from finetune_client.transfer.wire import Disconnected, Wire

_PAUSES_SECONDS = (0, 1, 2, 4, 8, 15)


class _Tries:
    """Spaces out the tries of one operation, and gives up after several in a row have failed."""

    def __init__(self, session: PodSession) -> None:
        self._session = session
        self.reset()

    def reset(self) -> None:
        self._pauses = iter(() if self._session.use in (Use.FOLLOW, Use.GLANCE) else _PAUSES_SECONDS)

    @contextmanager
    def attempt(self) -> Iterator[None]:
        """Suppresses a lost connection while there are tries left."""
        try:
            yield
        except (Disconnected, ConnectionLost) as error:
            self._session.close()
            if (pause := next(self._pauses, None)) is not None:
                time.sleep(pause)
            elif isinstance(error, ConnectionLost):
                raise
            else:
                raise ConnectionLost(f"The pod that moves the job's files was lost ({error}): try again.") from None
        except (FilesError, FileNotFoundError):
            raise
        except BaseException:
            # An exchange that was broken off leaves the stream out of step.
            self._session.close()
            raise


class PodFiles(Files):
    def __init__(self, session: PodSession, location: str) -> None:
        super().__init__(location)
        self._session = session

    def size(self, name: str) -> int:
        return self._call("size", name)

    def names_in(self, folder: str) -> list[str]:
        return self._call("names_in", folder)

    def sizes(self, folder: str) -> dict[str, int]:
        return self._call("sizes", folder)

    def read(self, name: str, start: int = 0, length: int | None = None) -> Iterator[bytes]:
        tries, done = _Tries(self._session), 0
        while True:
            with tries.attempt():
                wire = self._request("read", name, start + done, None if length is None else length - done)
                for block in wire.receive_blocks():
                    done += len(block)
                    tries.reset()
                    yield block
                return

    def write(self, name: str, blocks: Iterable[bytes], size: int) -> None:
        self._call("write", name, size, blocks=blocks)

    def copy(self, source: str, name: str) -> None:
        self._call("copy", source, name)

    def remove(self, name: str) -> None:
        self._call("remove", name)

    def run_python(self, arguments: list[str]) -> tuple[int, str]:
        """Returns the exit code and the output."""
        code, output = self._call("run", *arguments)
        return code, output

    def _request(self, operation: str, *arguments: object) -> Wire:
        wire = self._session.wire()
        wire.send(operation=operation, location=self.location, arguments=arguments)
        return wire

    def _call(self, operation: str, *arguments: object, blocks: Iterable[bytes] | None = None) -> Any:
        tries = _Tries(self._session)
        while True:
            with tries.attempt():
                wire = self._request(operation, *arguments)
                if blocks is not None:
                    wire.send_blocks(blocks)
                # An empty message is a heartbeat.
                while not (answer := wire.receive()):
                    pass
                return answer["result"]
