"""Forwards one connection from a loopback port of this machine to a pod's, over the API server's WebSocket."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Any
from urllib.parse import urlsplit
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

import aiohttp

from finetune_client.cluster.api import TIMEOUT_SECONDS, ApiError, KubeApi, core_path
from finetune_client.errors import ConnectionLost, FinetuneError

_PROTOCOL, _DATA = "v4.channel.k8s.io", b"\0"
_PORT_BYTES, _BLOCK_BYTES = 2, 2**16


@asynccontextmanager
async def forwarded_port(api: KubeApi, namespace: str, pod: str, port: int) -> AsyncIterator[int]:
    async with aiohttp.ClientSession() as http:
        channel = await _open(http, api, namespace, pod, port)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            relay = asyncio.create_task(_relay(listener, channel))
            try:
                yield listener.getsockname()[1]
            finally:
                relay.cancel()
                await asyncio.wait([relay])


async def _open(
    http: aiohttp.ClientSession, api: KubeApi, namespace: str, pod: str, port: int
) -> aiohttp.ClientWebSocketResponse:
    configuration = api.context.configuration
    # Renewing a token may run a credential plugin.
    headers = await asyncio.to_thread(api.context.headers)
    try:
        async with asyncio.timeout(TIMEOUT_SECONDS):
            return await http.ws_connect(
                f"{configuration.host}{core_path(namespace, 'pods')}/{pod}/portforward?ports={port}",
                protocols=[_PROTOCOL],
                headers=list(headers.items()),
                max_msg_size=0,
                **_transport_options(configuration),
            )
    except aiohttp.WSServerHandshakeError as error:
        raise _refusal(api, namespace, pod, error.status) from None
    except (aiohttp.ClientError, OSError) as error:
        raise api.unreachable(error) from None


def _refusal(api: KubeApi, namespace: str, pod: str, status: int) -> FinetuneError:
    if status == 401:
        return api.refusal(status, b"")
    if status == 403:
        message = f"You may not forward a port (pods/portforward) in the namespace {namespace}"
        return ApiError(f"{message}: ask an administrator for the `edit` role there.", status, lacks_right=True)
    return ConnectionLost(f"The cluster forwards no port to the pod {pod} (status {status}).")


def _transport_options(configuration: Any) -> dict[str, Any]:
    address, options = urlsplit(configuration.host), {}
    if address.scheme == "https":
        context = ssl.create_default_context(cafile=configuration.ssl_ca_cert)
        # Many clusters' certificates lack extensions that Python 3.13 asks for, and kubectl does not.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if not configuration.verify_ssl:
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if configuration.cert_file:
            context.load_cert_chain(configuration.cert_file, configuration.key_file)
        options = {"ssl": context, "server_hostname": configuration.tls_server_name}
    if configuration.proxy and not proxy_bypass_environment(address.netloc, {"no": configuration.no_proxy or ""}):
        options |= {"proxy": configuration.proxy, "proxy_headers": configuration.proxy_headers}
    return options


async def _relay(listener: socket.socket, channel: aiohttp.ClientWebSocketResponse) -> None:
    listener.setblocking(False)
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    reader, writer = await asyncio.open_connection(sock=connection)
    directions = [asyncio.create_task(_to_pod(reader, channel)), asyncio.create_task(_from_pod(channel, writer))]
    try:
        await asyncio.wait(directions, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for direction in directions:
            direction.cancel()
        writer.close()


async def _to_pod(reader: asyncio.StreamReader, channel: aiohttp.ClientWebSocketResponse) -> None:
    with suppress(OSError):
        while block := await reader.read(_BLOCK_BYTES):
            await channel.send_bytes(_DATA + block)


async def _from_pod(channel: aiohttp.ClientWebSocketResponse, writer: asyncio.StreamWriter) -> None:
    """Each of the two channels begins with the port's number. Anything more on the second is an error's text."""
    begun: set[bytes] = set()
    with suppress(OSError):
        async for frame in channel:
            if frame.type is not aiohttp.WSMsgType.BINARY:
                return
            number = frame.data[:1]
            content = frame.data[1:] if number in begun else frame.data[1 + _PORT_BYTES :]
            begun.add(number)
            if number != _DATA and content:
                return
            writer.write(content)
            await writer.drain()
