"""`finetune serve`: answers OpenAI's API with a run or a model, until it is told to stop."""

import asyncio
import errno
import ipaddress
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import suppress

from aiohttp import web

from finetune_worker.commands.export import WrongArgument
from finetune_worker.commands.served_models import open_models
from finetune_worker.commands.served_source import ServeOptions
from finetune_worker.common.sockets import listen_on, raise_open_file_limit
from finetune_worker.serving.api import ServedModel, application

__all__ = ["ServeOptions", "WrongArgument", "serve"]

# Requests that are under way when the server is told to stop have this long to end.
_SHUTDOWN_SECONDS = 2


def serve(
    run_or_model: str,
    options: ServeOptions | None = None,
    *,
    host: str = "127.0.0.1",
    port: int = 8000,
    api_key: str | None = None,
    on_ready: Callable[[str, list[str]], None],
) -> None:
    """Serves until SIGINT or SIGTERM, in the main thread. `on_ready` gets the base URL and the models' names."""
    if not (api_key or _is_loopback(host)):
        raise WrongArgument(f"--host {host} lets other machines in, so it needs a key. Give one with --api-key.")
    raise_open_file_limit()
    # SIGTERM has to unwind a load as Ctrl-C does, or its temporary files would stay.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # The port is taken first, so that nobody waits for a model only to learn that the port is in use.
        with suppress(KeyboardInterrupt), _listen(host, port) as listener, open_models(run_or_model, options) as models:
            url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
            asyncio.run(_answer(listener, models, api_key or None, lambda: on_ready(url, list(models))))
    finally:
        signal.signal(signal.SIGTERM, handler)


async def _answer(
    listener: socket.socket, models: Mapping[str, ServedModel], api_key: str | None, on_ready: Callable[[], None]
) -> None:
    stop = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    runner = web.AppRunner(application(lambda: models, api_key), access_log=None, shutdown_timeout=_SHUTDOWN_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=socket.SOMAXCONN).start()
        on_ready()
        await stop.wait()
    finally:
        await runner.cleanup()


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        return listen_on(host, port)
    except (OSError, OverflowError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise WrongArgument(f"Port {port} is in use on {host}. Choose another with --port.") from None
        reason = str(getattr(error, "strerror", None) or error).partition(" (while")[0].rstrip(".")
        raise WrongArgument(
            f"Port {port} of {host} cannot be listened on: {reason}. Check --host and --port."
        ) from None
