"""What the client and its server in a pod send each other: JSON messages, and streams of blocks with a checksum."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import xxhash

from finetune_client.transfer.files import FilesError

# The server prints this line when it is ready. A site's start-up hooks may print others before it.
GREETING = b"finetune-files\n"
_HEADER = struct.Struct("<cI")
_MESSAGE, _BLOCK = b"M", b"B"
_MAX_FRAME_BYTES = 2**26


class Disconnected(Exception):
    pass


class Wire:
    def __init__(self, read: Callable[[int], bytes], write: Callable[[bytes], object]) -> None:
        """`read` returns fewer bytes than it was asked for only at the end of the stream."""
        self._read, self._write = read, write

    def send(self, **message: Any) -> None:
        self._send(_MESSAGE, json.dumps(message).encode())

    def send_error(self, error: Exception) -> None:
        self.send(error=str(error), missing=isinstance(error, FileNotFoundError))

    def send_blocks(self, blocks: Iterable[bytes]) -> None:
        checksum = xxhash.xxh3_128()
        for block in blocks:
            checksum.update(block)
            self._send(_BLOCK, block)
        self.send(checksum=checksum.hexdigest())

    def receive(self) -> dict[str, Any]:
        """Returns the next message, or raises the error that the other side has sent."""
        kind, content = self._receive()
        if kind != _MESSAGE:
            raise Disconnected("the stream is out of step")
        return _opened(content)

    def receive_blocks(self) -> Iterator[bytes]:
        checksum = xxhash.xxh3_128()
        while (frame := self._receive())[0] == _BLOCK:
            checksum.update(frame[1])
            yield frame[1]
        if _opened(frame[1])["checksum"] != checksum.hexdigest():
            raise FilesError("A file was damaged on its way. Try again.")

    def _send(self, kind: bytes, content: bytes) -> None:
        self._write(_HEADER.pack(kind, len(content)) + content)

    def _receive(self) -> tuple[bytes, bytes]:
        kind, length = _HEADER.unpack(self._exactly(_HEADER.size))
        if kind not in (_MESSAGE, _BLOCK) or length > _MAX_FRAME_BYTES:
            raise Disconnected("the stream is out of step")
        return kind, self._exactly(length)

    def _exactly(self, length: int) -> bytes:
        if len(content := self._read(length)) < length:
            raise Disconnected("the stream has ended")
        return content


def _opened(content: bytes) -> dict[str, Any]:
    message = json.loads(content)
    if "error" in message:
        raise (FileNotFoundError if message["missing"] else FilesError)(message["error"])
    return message
