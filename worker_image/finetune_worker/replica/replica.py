"""A rollout pod's life: it starts its sampler, says that it is ready, and watches the sampler from then on."""

import asyncio
import logging
import socket
from pathlib import Path

from aiohttp import web

from finetune_api.messages import Outcome
from finetune_worker.agent.status_server import StatusServer
from finetune_worker.common.errors import JobError
from finetune_worker.common.launch import Launch
from finetune_worker.common.sockets import listen_on
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.replica import devices
from finetune_worker.replica.base_model import BaseModel
from finetune_worker.replica.built_in import BuiltInEngine
from finetune_worker.replica.engine import Engine
from finetune_worker.replica.outcomes import outcome_of
from finetune_worker.replica.policy_host import PolicyHost
from finetune_worker.replica.routes import ReplicaRoutes
from finetune_worker.replica.vllm_engine import VllmEngine
from finetune_worker.replica.vllm_process import Launcher
from finetune_worker.rollout.vllm_limits import require_vllm_loads

log = logging.getLogger(__name__)

_CHECK_SECONDS = 0.2
_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 1, 30


class Replica:
    def __init__(self, launch: Launch, status_server: StatusServer, address: str, vllm_folder: Path | None) -> None:
        self._launch, self._status_server = launch, status_server
        self._address, self._vllm_folder = address, vllm_folder
        self._launcher: Launcher | None = None

    async def run(self) -> None:
        """Runs until it is cancelled, or until it has reported that it cannot go on."""
        try:
            if self._launch.spec.rollouts.engine == "vllm":
                # This comes first, since vLLM's container ends with this one only once it runs the launcher.
                self._launcher = Launcher(self._vllm_folder, self._launch.node_config.cache)
            host = await self._prepare()
            routes = ReplicaRoutes(host, self._report)
            # A request whose caller has gone is cancelled, so that it frees its place in the batch.
            server = web.AppRunner(routes.application(), access_log=None, handler_cancellation=True)
            await server.setup()
            listener = listen_on(self._address)
            await web.SockSite(server, listener, backlog=socket.SOMAXCONN).start()
            log.info("Ready to sample.")
            self._status_server.post(prepared=True, sampler_port=listener.getsockname()[1])
            while True:
                await asyncio.sleep(_CHECK_SECONDS)
                await host.check()
        except Exception as error:
            self._report(outcome_of(error))

    def _report(self, outcome: Outcome | None) -> None:
        """The first failure stands. A pod that is being evicted loses vLLM first, which is none."""
        before, is_terminating = self._status_server.report.outcome, self._status_server.report.terminating
        if outcome != before and (not before or before.kind == "Waiting") and not is_terminating:
            if outcome:
                log.warning("%s", outcome.message)
            self._status_server.post(outcome=outcome)

    async def _prepare(self) -> PolicyHost:
        pause = _FIRST_RETRY_SECONDS
        while True:
            try:
                host = PolicyHost(self._launch, self._start_engine)
                await self._prepare_once(host)
            except JobError as error:
                if error.kind != "Waiting":
                    raise
                self._report(error.outcome())
                await asyncio.sleep(pause)
                pause = min(2 * pause, _LONGEST_RETRY_SECONDS)
            else:
                self._report(None)
                return host

    async def _prepare_once(self, host: PolicyHost) -> None:
        try:
            await host.prepare()
        except JobError as error:
            if error.kind != "Invalid":
                raise
            # The guess may be at fault. If not, the trainer meets the same problem, or this pod does with its model.
            log.info("The model will be loaded once the trainer has named it. %s", error)

    async def _start_engine(self, base: BaseModel, model_spec: ModelSpec) -> Engine:
        if not self._launcher:
            device = await asyncio.to_thread(devices.select_device, self._launch)
            return await BuiltInEngine.start(base, model_spec, device)
        visible = devices.visible_to_vllm(self._launch)
        on_gpu = bool(visible) or devices.asks_for_gpus(self._launch)
        require_vllm_loads(base.spec, model_spec.outline, model_spec.lora, on_gpu and base.precision == "fp32")
        return await VllmEngine.start(base, model_spec, self._launcher, visible, on_gpu)
