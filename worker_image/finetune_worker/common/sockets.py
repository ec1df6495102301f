"""What a process needs in order to serve many connections. The client imports this too."""

import socket
from contextlib import suppress


def listen_on(address: str, port: int = 0) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def raise_open_file_limit(wanted: int = 2**20) -> None:
    """Each episode or request takes a few descriptors, and many systems begin with a limit of 256 or 1,024."""
    # Windows has no such limit, and a sandbox may forbid changing it.
    with suppress(ImportError, OSError, ValueError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < wanted:
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted if hard < 0 else min(hard, wanted), hard))
