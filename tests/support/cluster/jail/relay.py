"""The jail's only door: connections to a socket that was opened outside are passed on to the API server."""

import socket
import threading
from contextlib import suppress


def relay_in_background(listener: socket.socket, destination: tuple[str, int]) -> None:
    def accept_forever() -> None:
        while True:
            client, _ = listener.accept()
            threading.Thread(target=_relay, args=(client, destination), daemon=True).start()

    threading.Thread(target=accept_forever, daemon=True).start()


def _relay(client: socket.socket, destination: tuple[str, int]) -> None:
    with suppress(ConnectionRefusedError), client, socket.create_connection(destination) as server:
        replies = threading.Thread(target=_copy, args=(server, client), daemon=True)
        replies.start()
        _copy(client, server)
        replies.join()


def _copy(source: socket.socket, sink: socket.socket) -> None:
    with suppress(OSError):
        sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while data := source.recv(1 << 16):
            sink.sendall(data)
    with suppress(OSError):
        sink.shutdown(socket.SHUT_WR)
