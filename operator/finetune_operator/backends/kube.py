"""The API server, spoken to in plain JSON. The client's typed models would drop unknown fields of a pod template."""

import asyncio
import json
import os
from typing import Any

from kubernetes.aio import client, config
from prometheus_client import Counter

from finetune_operator.manifests import Manifest

_TIMEOUT_SECONDS = 30
# Fewer than the client's 100 connections, so that the lease's renewal never queues.
_CONCURRENT_CALLS = 96
_REQUESTS = Counter("finetune_operator_api_requests", "Calls to the API server, watches aside.", ("method", "code"))


class ApiError(Exception):
    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status, self.reason = status, reason


class Kube:
    def __init__(self, api: Any) -> None:
        self.api = api
        self.configuration = api.configuration
        self._slots = asyncio.Semaphore(_CONCURRENT_CALLS)

    @classmethod
    async def connect(cls) -> "Kube":
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config()
        else:
            await config.load_kube_config(os.environ.get("KUBECONFIG"), persist_config=False)
        return cls(client.ApiClient())

    async def aclose(self) -> None:
        await self.api.close()

    async def find(self, path: str) -> Manifest | None:
        try:
            return await self.call("GET", path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def call(self, method: str, path: str, body: Manifest | None = None, **query: str) -> Manifest:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        async with self._slots:
            request = await self.api.param_serialize(
                method,
                path,
                query_params=list(query.items()),
                header_params={"Accept": "application/json", "Content-Type": content_type},
                body=body,
                auth_settings=["BearerToken"],
            )
            code = "none"
            try:
                response = await self.api.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
                data, code = await response.read(), str(response.status)
            finally:
                _REQUESTS.labels(method, code).inc()
        if response.status < 300:
            return json.loads(data)
        status = json.loads(data) if data.startswith(b"{") else {"message": str(response.reason)}
        raise ApiError(response.status, status.get("message", ""), status.get("reason", ""))
