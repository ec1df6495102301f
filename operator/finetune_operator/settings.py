"""The operator's settings, from FINETUNE_* environment variables. The chart sets them all, and none is required."""

import socket
from importlib.metadata import version
from typing import Literal

from pydantic import Field
from pydantic_settings import BaseSettings, SettingsConfigDict

from finetune_operator.manifests.platform import NetworkRules, Platform, WorkerDefaults


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FINETUNE_", env_ignore_empty=True)

    worker_image: str = f"finetune-worker:{version('finetune-operator')}"
    worker_defaults: WorkerDefaults = WorkerDefaults()
    network_policy: NetworkRules = NetworkRules()
    # Empty: all.
    watch_namespaces: list[str] = []
    # The operator's own.
    namespace: str | None = None
    service_account: str | None = None
    # Absent: no election, so there must be one replica.
    lease: str | None = None
    identity: str = Field(default_factory=socket.gethostname, validation_alias="POD_ID")
    # For /healthz, /readyz and /metrics. Absent: they are not served.
    http_port: int | None = None
    # Absent: every interface.
    http_address: str | None = None
    gang_seconds: float = Field(300, gt=0)
    log_format: Literal["json", "text"] = "json"

    @property
    def platform(self) -> Platform:
        return Platform(**{name: getattr(self, name) for name in Platform.model_fields})
