"""Stands between an operator and the API server, and holds back or loses the events of its watches."""

import asyncio
import json
import ssl
import threading
from base64 import b64decode
from contextlib import contextmanager, suppress

import aiohttp
from aiohttp import web

from tests.support.cluster.control_plane import LOOPBACK


class WatchProxy:
    def __init__(self, kubeconfig):
        self._config = json.loads(kubeconfig.read_text())
        self._flowing = threading.Event()
        self._flowing.set()
        self._loses = False
        self.lost = 0

    @contextmanager
    def holding_back(self):
        self._flowing.clear()
        yield
        self._flowing.set()

    @contextmanager
    def losing(self):
        self._loses = True
        yield
        self._loses = False

    @contextmanager
    def serving(self, kubeconfig):
        """Writes a kubeconfig that leads here."""
        loop, application = asyncio.new_event_loop(), web.Application()
        application.router.add_route("*", "/{path:.*}", self._forward)
        runner = web.AppRunner(application, shutdown_timeout=0.1, handler_cancellation=True)
        loop.run_until_complete(runner.setup())
        loop.run_until_complete(web.TCPSite(runner, LOOPBACK, 0).start())
        here = {"name": "test", "cluster": {"server": f"http://{LOOPBACK}:{runner.addresses[0][1]}"}}
        kubeconfig.write_text(json.dumps({**self._config, "clusters": [here]}))
        threading.Thread(target=loop.run_forever, daemon=True).start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)

    async def _forward(self, request):
        upstream = self._config["clusters"][0]["cluster"]
        trust = ssl.create_default_context(cadata=b64decode(upstream["certificate-authority-data"]).decode())
        headers = {name: request.headers[name] for name in ("Authorization", "Content-Type") if name in request.headers}
        options = {"headers": headers, "data": await request.read() or None, "ssl": trust}
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session,
            session.request(request.method, upstream["server"] + request.raw_path, **options) as answer,
        ):
            if "watch" not in request.query:
                return web.Response(status=answer.status, body=await answer.read(), content_type=answer.content_type)
            response = web.StreamResponse(status=answer.status, headers={"Content-Type": "application/json"})
            await response.prepare(request)
            with suppress(ConnectionError):
                async for event in answer.content:
                    while not self._flowing.is_set():
                        await asyncio.sleep(0.02)
                    self.lost += self._loses
                    await response.write(b"" if self._loses else event)
            return response
