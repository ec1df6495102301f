"""The operator's settings, from FINETUNE_* environment variables. The chart sets them all, and none is required."""

import socket
from importlib.metadata import version
from typing import Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from finetune_operator.manifests.platform import VLLM_IMAGE, NetworkRules, Platform, WorkerDefaults, WorkerProfile


class OperatorSettings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FINETUNE_", env_ignore_empty=True)

    worker_image: str = f"finetune-worker:{version('finetune-operator')}"
    vllm_image: str = VLLM_IMAGE
    worker_defaults: WorkerDefaults = WorkerDefaults()
    worker_profiles: dict[str, WorkerProfile] = {}
    model_cache_claim: str | None = None
    platform_assigns_uids: bool = False
    network_policy: NetworkRules = NetworkRules()
    # An empty list means all namespaces.
    watch_namespaces: list[str] = []
    # The operator itself runs in this namespace, under this service account.
    namespace: str | None = None
    service_account: str | None = None
    # Without the name of a Lease there is no leader election, so the operator must have a single replica.
    lease: str | None = None
    identity: str = Field(default_factory=socket.gethostname, validation_alias="POD_ID")
    # This port serves /healthz, /readyz and /metrics. Without a port they are not served.
    http_port: int | None = None
    # Without an address the server listens on every interface.
    http_address: str | None = None
    gang_seconds: float = Field(300, gt=0)
    log_format: Literal["json", "text"] = "json"

    @property
    def platform(self) -> Platform:
        return Platform(**{name: getattr(self, name) for name in Platform.model_fields})
