"""The API server, spoken to in plain JSON. The client's typed models would drop unknown fields of a pod template."""

import json
import os
from typing import Any

from kubernetes.aio import client, config

from finetune_operator.manifests import Manifest

_TIMEOUT_SECONDS = 30


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Kube:
    def __init__(self, api: Any) -> None:
        self._api = api
        self.configuration = api.configuration

    @classmethod
    async def connect(cls) -> "Kube":
        if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
            config.load_incluster_config()
        else:
            await config.load_kube_config(persist_config=False)
        return cls(client.ApiClient())

    async def close(self) -> None:
        await self._api.close()

    async def call(self, method: str, path: str, body: Manifest | None = None, **query: str) -> Manifest:
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        request = await self._api.param_serialize(
            method,
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json", "Content-Type": content_type},
            body=body,
            auth_settings=["BearerToken"],
        )
        response = await self._api.call_api(*request, _request_timeout=_TIMEOUT_SECONDS)
        data = await response.read()
        if response.status < 300:
            return json.loads(data)
        is_status = data.startswith(b"{")
        raise ApiError(response.status, json.loads(data).get("message", "") if is_status else str(response.reason))
