"""Opens the WebSocket to the leader of a job's present attempt."""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import aiohttp

from finetune_api import episode_leases as leases
from finetune_client.backend import Backend, StoredJob, Use
from finetune_client.errors import ConnectionLost
from finetune_client.run_folder import RunFolder
from finetune_worker.episodes.message_socket import MessageSocket

# A job that has been quiet for this long is pinged, and is given up after half as long again.
_PING_SECONDS = 10.0
_CONNECT_SECONDS = 30


@asynccontextmanager
async def connected(backend: Backend, job: StoredJob, port: int) -> AsyncIterator[MessageSocket]:
    """Raises ConnectionLost or StorageError if another try may succeed."""
    try:
        keys = await asyncio.to_thread(_read_keys, backend, job)
        async with backend.forwarded(job, port) as local_port, aiohttp.ClientSession() as http:
            async with asyncio.timeout(_CONNECT_SECONDS):
                socket = await http.ws_connect(
                    f"http://127.0.0.1:{local_port}{leases.ROUTE}",
                    headers={"Authorization": f"Bearer {keys.script}"},
                    heartbeat=_PING_SECONDS,
                    max_msg_size=0,
                )
                _require_welcome(await socket.receive(), keys)
            yield MessageSocket(socket)
    except (aiohttp.ClientError, OSError) as error:
        raise ConnectionLost(f"Its port {port} does not answer ({str(error) or type(error).__name__}).") from None


def _read_keys(backend: Backend, job: StoredJob) -> leases.Keys:
    name = leases.keys_file(job.status.attempt)
    with backend.storage(job, Use.FOLLOW) as storage:
        folder = RunFolder(storage.at(storage.run_location))
        try:
            return leases.Keys.model_validate_json(folder.read(name))
        except (FileNotFoundError, ValueError):
            raise ConnectionLost(f"{folder.uri(name)} is missing or damaged. The next attempt writes one.") from None


def _require_welcome(frame: aiohttp.WSMessage, keys: leases.Keys) -> None:
    """Once an attempt has died, another program may have its port, and must not get to steer the user's agent."""
    expected = keys.job.encode()
    try:
        welcome = leases.decode(frame.data)
    except (ValueError, TypeError):
        welcome = None
    if not isinstance(welcome, leases.Welcome) or not secrets.compare_digest(welcome.key.encode(), expected):
        raise ConnectionLost("What listens on its port is not the job.")
