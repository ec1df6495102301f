"""What a process needs in order to serve many connections."""

import resource
import socket
from contextlib import suppress


def listen_on(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def raise_open_file_limit() -> None:
    """Each episode or request takes a few descriptors, and many systems begin with a limit of 1,024."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
