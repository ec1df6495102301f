"""The standard input and output of a command in a pod, over the API server's WebSocket.

The Kubernetes library's stream has no timeout, and keeps in memory whatever arrives faster than it is read. The
WebSocket library makes the connection, but frames in Python too slowly for a model's gigabytes.
"""

import ssl
import struct
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import websocket
from kubernetes.stream.ws_client import websocket_proxycare
from websocket import ABNF

from finetune_client.cluster.api import KubeApi, core_path
from finetune_client.transfer.wire import Disconnected

_PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT = b"\0", b"\1"
_SILENT_SECONDS = 120
_LAST_WORDS_BYTES, _BUFFER_BYTES = 2000, 2**18
_TWO_BYTE_LENGTH = 126


class ExecStream:
    def __init__(self, api: KubeApi, namespace: str, pod: str, container: str, command: Sequence[str]) -> None:
        configuration = api.context.configuration
        query = {"container": container, "command": command, **dict.fromkeys(("stdin", "stdout", "stderr"), "true")}
        url = f"{configuration.host}{core_path(namespace, 'pods')}/{pod}/exec?{urlencode(query, doseq=True)}"
        self._pending = b""
        # This is the end of what the command wrote to its standard error, and of the runtime's report.
        self._last_words = b""
        try:
            self._socket = websocket.create_connection(
                url.replace("http", "ws", 1),
                timeout=_SILENT_SECONDS,
                header=[f"{name}: {value}" for name, value in api.context.headers().items()],
                subprotocols=[_PROTOCOL],
                sslopt=_tls_options(configuration),
                **websocket_proxycare({}, configuration, url, None),
            )
        except websocket.WebSocketBadStatusException as error:
            refusal = api.refusal(error.status_code, error.resp_body or b"")
            # Any other status means that the pod or its container has just gone.
            raise refusal if error.status_code in (401, 403) else Disconnected(str(refusal)) from None
        except (websocket.WebSocketException, OSError) as error:
            raise api.unreachable(error) from None
        assert self._socket.sock
        self._connection, self._input = self._socket.sock, self._socket.sock.makefile("rb", _BUFFER_BYTES)
        self._channel = b""

    def write(self, data: bytes) -> None:
        self._send_frame(ABNF.OPCODE_BINARY, _STDIN, data)

    def read(self, length: int) -> bytes:
        parts, held = [self._pending], len(self._pending)
        while held < length:
            parts.append(self._next_output())
            held += len(parts[-1])
        cut = len(parts[-1]) - (held - length)
        parts[-1], self._pending = parts[-1][:cut], parts[-1][cut:]
        return b"".join(parts)

    def close(self) -> None:
        self._input.close()
        self._socket.shutdown()

    def _next_output(self) -> bytes:
        while True:
            first, length = self._exactly(2)
            if length >= _TWO_BYTE_LENGTH:
                length = int.from_bytes(self._exactly(2 if length == _TWO_BYTE_LENGTH else 8))
            opcode = first & 0x0F
            # A message begins with its channel, and may go on in further frames.
            if opcode == ABNF.OPCODE_BINARY and length:
                self._channel, length = self._exactly(1), length - 1
            content = self._exactly(length)
            if opcode == ABNF.OPCODE_CLOSE:
                raise self._ended("the command has ended")
            if opcode == ABNF.OPCODE_PING:
                self._send_frame(ABNF.OPCODE_PONG, content)
            elif opcode != ABNF.OPCODE_PONG and self._channel == _STDOUT:
                return content
            else:
                self._last_words = (self._last_words + content)[-_LAST_WORDS_BYTES:]

    def _exactly(self, length: int) -> bytes:
        try:
            content = self._input.read(length)
        except OSError as error:
            raise self._ended(str(error)) from None
        if len(content) < length:
            raise self._ended("the connection has ended")
        return content

    def _send_frame(self, opcode: int, *parts: bytes) -> None:
        length = sum(map(len, parts))
        if length < _TWO_BYTE_LENGTH:
            size = struct.pack("!B", 0x80 | length)
        else:
            size = struct.pack("!BH", 0xFE, length) if length < 2**16 else struct.pack("!BQ", 0xFF, length)
        try:
            # A mask of zeros leaves the content as it is. Masks protect plain HTTP's caches, which TLS hides this from.
            self._connection.sendall(b"".join((bytes([0x80 | opcode]), size, bytes(4), *parts)))
        except OSError as error:
            raise Disconnected(str(error)) from None

    def _ended(self, how: str) -> Disconnected:
        return Disconnected(" ".join(self._last_words.decode(errors="replace").split())[-400:] or how)


def _tls_options(configuration: Any) -> dict[str, Any]:
    options = {
        "cert_reqs": ssl.CERT_REQUIRED if configuration.verify_ssl else ssl.CERT_NONE,
        "ca_certs": configuration.ssl_ca_cert,
        "certfile": configuration.cert_file,
        "keyfile": configuration.key_file,
        "server_hostname": configuration.tls_server_name,
    }
    return {name: value for name, value in options.items() if value is not None}
