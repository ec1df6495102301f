"""The API server, spoken to in plain JSON. The client's typed models would drop unknown fields of a pod template."""

import asyncio
import json
import os
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from kubernetes.aio import client, config
from prometheus_client import Counter

from finetune_operator.manifests import Manifest

_TIMEOUT_SECONDS = 30
# Fewer than the client's 100 connections, which leaves one for the lease.
_CONCURRENT_CALLS = 96
# Creating a pod may wait on a slow webhook, and must leave room for other namespaces and other calls.
_CREATIONS, _CREATIONS_IN_A_NAMESPACE = 72, 24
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
        self._creations = asyncio.Semaphore(_CREATIONS)
        self._creations_at: dict[str, asyncio.Semaphore] = defaultdict(
            lambda: asyncio.Semaphore(_CREATIONS_IN_A_NAMESPACE)
        )

    @classmethod
    async def connect(cls) -> "Kube":
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config()
        else:
            await config.load_kube_config(os.environ.get("KUBECONFIG"), persist_config=False)
        return cls(client.ApiClient())

    async def aclose(self) -> None:
        await self.api.close()

    def with_its_own_queue(self) -> "Kube":
        return Kube(self.api)

    async def create(self, path: str, build: Callable[[], Manifest]) -> Manifest:
        """The object is built when its turn comes, since thousands may be waiting."""
        async with self._creations_at[path], self._creations:
            return await self.call("POST", path, build(), fieldValidation="Strict")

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
