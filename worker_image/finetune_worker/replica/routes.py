"""A rollout pod's server: OpenAI's routes, and vLLM's for loading weights, whose paths name folders of the run.

Every route but /health needs the key that the job's latest attempt has left in the run folder. That also shuts out an
earlier attempt that is still running.
"""

import asyncio
import hmac
import logging
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from finetune_api.messages import Outcome
from finetune_worker.checkpoint.policy_versions import PolicyVersion
from finetune_worker.common.errors import JobError
from finetune_worker.replica.outcomes import outcome_of
from finetune_worker.replica.policy_host import OutdatedVersion, PolicyHost
from finetune_worker.run.manifest import CorruptCheckpoint
from finetune_worker.serving import api

log = logging.getLogger(__name__)

# Requests with a wrong key make the pod read the run folder at most once in this time.
_LOOK_SECONDS = 0.2
_STATUSES = {"Invalid": HTTPStatus.UNPROCESSABLE_ENTITY, "Waiting": HTTPStatus.SERVICE_UNAVAILABLE}


class ReplicaRoutes:
    def __init__(self, host: PolicyHost, report: Callable[[Outcome | None], None]) -> None:
        """`report` is told how each change of the weights has ended, unless the fault is in the version."""
        self._host, self._report = host, report
        self._next_look: asyncio.Task[None] | None = None
        self._changes: set[asyncio.Task[web.Response]] = set()

    def application(self) -> web.Application:
        application = api.application(self._host.models, api_key=None)
        application.middlewares.insert(0, self._require_key)
        application.router.add_post("/v1/load_lora_adapter", self._load_adapter)
        application.router.add_post("/v1/unload_lora_adapter", self._unload_adapter)
        application.router.add_post("/collective_rpc", self._reload_weights)
        return application

    @web.middleware
    async def _require_key(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != "/health" and not self._has_key(request):
            self._next_look = self._next_look or asyncio.create_task(self._look_for_trainer())
            try:
                await asyncio.shield(self._next_look)
            except JobError as error:
                log.warning("%s", error)
                return _error(HTTPStatus.SERVICE_UNAVAILABLE, "The pod cannot read the run folder. Its log says why.")
            if not self._has_key(request):
                return _error(HTTPStatus.UNAUTHORIZED, "The key is not the latest one in this pod's run folder.")
        return await handler(request)

    def _has_key(self, request: web.Request) -> bool:
        given, trainer = request.headers.get("Authorization", "").encode(errors="replace"), self._host.trainer
        return trainer is not None and hmac.compare_digest(given, f"Bearer {trainer.api_key}".encode())

    async def _look_for_trainer(self) -> None:
        """Serves all the requests that come before the reading begins, and so after their attempt has left its key."""
        await asyncio.sleep(_LOOK_SECONDS)
        self._next_look = None
        await self._host.look_for_trainer()

    async def _load_adapter(self, request: web.Request) -> web.Response:
        version = PolicyVersion.in_folder(await _text(request, "lora_path"))
        if not version or await _text(request, "lora_name") != version.served_as(is_adapter=True):
            return _error(HTTPStatus.BAD_REQUEST, "lora_path and lora_name must be those of a version of the policy.")
        return await self._change(self._host.load(version))

    async def _unload_adapter(self, request: web.Request) -> web.Response:
        return await self._change(self._host.unload(await _text(request, "lora_name")))

    async def _reload_weights(self, request: web.Request) -> web.Response:
        version = PolicyVersion.in_folder(await _text(request, "kwargs", "weights_path"))
        if not version or await _text(request, "method") != "reload_weights":
            return _error(HTTPStatus.BAD_REQUEST, "The only method is reload_weights, for a version of the policy.")
        return await self._change(self._host.load(version))

    async def _change(self, work: Awaitable[None]) -> web.Response:
        """Goes through with the change even if the caller hangs up."""
        task = asyncio.create_task(self._answer_to(work))
        self._changes.add(task)
        task.add_done_callback(self._changes.discard)
        return await asyncio.shield(task)

    async def _answer_to(self, work: Awaitable[None]) -> web.Response:
        try:
            await work
        except OutdatedVersion as error:
            return _error(HTTPStatus.CONFLICT, str(error))
        except CorruptCheckpoint as damage:
            return _error(HTTPStatus.INTERNAL_SERVER_ERROR, f"The version is damaged: {damage}.")
        except Exception as error:
            self._report(outcome := outcome_of(error))
            return _error(_STATUSES.get(outcome.kind, HTTPStatus.INTERNAL_SERVER_ERROR), outcome.message)
        self._report(None)
        return web.Response(text="Success")


async def _text(request: web.Request, *keys: str) -> str:
    """Returns the text at this place in the body, or "" if there is none."""
    try:
        value: Any = await request.json()
        for key in keys:
            value = value[key]
    except (ValueError, TypeError, LookupError):
        return ""
    return value if isinstance(value, str) else ""


def _error(status: HTTPStatus, message: str) -> web.Response:
    return web.json_response({"error": {"message": message, "type": status.phrase, "code": status}}, status=status)
