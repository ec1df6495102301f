"""The standard input and output of a command in a pod, over the API server's WebSocket.

The library's own stream has no timeout, and keeps in memory whatever arrives faster than it is read.
"""

import ssl
import struct
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlencode

import websocket
from kubernetes.stream.ws_client import websocket_proxycare

from finetune_client.cluster.api import KubeApi, core_path
from finetune_client.transfer.wire import Disconnected

_PROTOCOL = "v4.channel.k8s.io"
_STDIN, _STDOUT = b"\0", b"\1"
_SILENT_SECONDS = 120
_LAST_WORDS_BYTES = 2000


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

    def write(self, data: bytes) -> None:
        # The frame is built here with a mask of zeros, because the library masks in Python at a few hundred MB/s.
        length = len(_STDIN) + len(data)
        if length < 126:
            header = struct.pack("!BB", 0x82, 0x80 | length)
        else:
            header = (
                struct.pack("!BBH", 0x82, 0xFE, length) if length < 2**16 else struct.pack("!BBQ", 0x82, 0xFF, length)
            )
        if not (connection := self._socket.sock):
            raise Disconnected("the connection is closed")
        try:
            connection.sendall(b"".join((header, bytes(4), _STDIN, data)))
        except OSError as error:
            raise Disconnected(str(error)) from None

    def read(self, length: int) -> bytes:
        parts, held = [self._pending], len(self._pending)
        while held < length:
            parts.append(self._next_output())
            held += len(parts[-1])
        cut = len(parts[-1]) - (held - length)
        parts[-1], self._pending = parts[-1][:cut], parts[-1][cut:]
        return b"".join(parts)

    def close(self) -> None:
        self._socket.shutdown()

    def _next_output(self) -> bytes:
        while True:
            try:
                opcode, message = self._socket.recv_data()
            except (websocket.WebSocketException, OSError) as error:
                raise self._ended(str(error)) from None
            if opcode == websocket.ABNF.OPCODE_CLOSE:
                raise self._ended("the command has ended")
            if message[:1] == _STDOUT:
                return message[1:]
            self._last_words = (self._last_words + message[1:])[-_LAST_WORDS_BYTES:]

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
