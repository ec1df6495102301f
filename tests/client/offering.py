"""A local job that offers episodes as a test tells it to. Its leases are the real ones, and its model only echoes."""

import asyncio
import fcntl
import socket
import threading
from contextlib import ExitStack

from aiohttp import web

from finetune_api.job import FineTuneJob
from finetune_api.messages import Assignment
from finetune_api.status import Status
from finetune_client import Client
from finetune_client.local.record import FOLDER, Record
from finetune_worker.common.launch import Launch, NodeConfig
from finetune_worker.episodes.external import ExternalAgents
from finetune_worker.rollout.calls import AgentTask, EpisodeAbandoned
from finetune_worker.storage.paths import run_folder
from tests.support.jobs import manifest


class OfferingJob:
    def __init__(self, storage):
        self.storage, self.record = storage, Record(storage / FOLDER / "job")
        self.record.folder.mkdir(parents=True)
        self._locks = ExitStack()
        self._locks.enter_context(self.record.locked("alive", fcntl.LOCK_SH))
        document = manifest(method="grpo", grpo={"agent": {"external": True}, "maxCalls": 5})
        document["metadata"] = {"name": "job", "namespace": "default", "uid": "1", "generation": 1}
        self.record.write(document)
        self._spec = FineTuneJob.model_validate(document).spec
        # These are the reports of waiting, the rows that were abandoned, and each call's row and text.
        self.waits, self.abandoned, self.calls = [], [], []
        self.attempt, self.port, self._runner, self._running = 0, None, None, set()
        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.start_attempt()

    def handle(self, **options):
        return Client.local(self.storage, **options).get("job")

    def set_status(self, **fields):
        self.record.write_status(Status(observed_generation=1, attempt=self.attempt, **fields))

    def start_attempt(self):
        self.attempt += 1
        self._in_loop(self._start()).result()
        self.set_status(phase="Running", episode_port=self.port)

    def end_attempt(self, phase="Recovering", **fields):
        if self._runner:
            self._in_loop(self._stop()).result()
        self.set_status(phase=phase, **fields)

    def offer(self, **row):
        """Returns the future of the episode's reward. An episode that is abandoned is offered again."""
        return self._in_loop(self._run(row))

    def close(self):
        self.end_attempt("Succeeded")
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._locks.close()

    def _in_loop(self, work):
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _start(self):
        assignment = Assignment(order="run", job_name="job", job_uid="1", attempt=self.attempt)
        launch = Launch(assignment, self._spec, NodeConfig(self.storage, None, self.storage, single_host=True), 0)
        self._agents = ExternalAgents(launch, run_folder(launch), self.waits.append)
        application = web.Application(client_max_size=2**26)
        application.router.add_post("/{number}/v1/chat/completions", self._echo)
        self._agents.add_routes(application)
        self._runner = web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1)
        await self._runner.setup()
        listener = socket.create_server(("127.0.0.1", 0))
        self.port = listener.getsockname()[1]
        await web.SockSite(self._runner, listener, backlog=1024).start()

    async def _stop(self):
        for episode in self._running:
            episode.cancel()
        await self._runner.cleanup()
        self._runner = None

    async def _run(self, row):
        self._running.add(asyncio.current_task())
        number = row.get("n", 0)
        url = f"http://127.0.0.1:{self.port}/{number}/v1"
        task = AgentTask(f"rows.jsonl, line {number + 1}", row, 1, 7, url, f"key-{number}", "policy", step=3)
        while True:
            try:
                return await (await self._agents.seat()).run(task)
            except EpisodeAbandoned:
                self.abandoned.append(number)

    async def _echo(self, request):
        number, text = request.match_info["number"], (await request.json())["messages"][-1]["content"]
        assert request.headers["Authorization"] == f"Bearer key-{number}"
        self.calls.append((int(number), text))
        if text == "slowly" and self.attempt == 1:
            await asyncio.Future()
        if text == f"break episode {number}":
            return web.json_response({"error": {"message": "Out of memory.", "type": "server_error"}}, status=500)
        if text == "too long":
            return web.json_response({"error": {"message": "Full.", "code": "context_length_exceeded"}}, status=400)
        return web.json_response({"choices": [{"message": {"role": "assistant", "content": f"{number}: {text}"}}]})
