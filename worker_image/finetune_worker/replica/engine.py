"""The interface of what samples in a rollout pod."""

from typing import Protocol

from finetune_worker.checkpoint.policy_versions import VersionReader
from finetune_worker.common.errors import JobError
from finetune_worker.inference.base import TokenSampler


class SamplerBroken(JobError):
    """This pod's sampler has died or hangs. A new pod may work."""

    kind = "Failed"


class Engine(Protocol):
    """All calls come from one event loop, and no two changes of the weights overlap."""

    @property
    def sampler(self) -> TokenSampler: ...

    async def load_adapter(self, name: str, version: VersionReader) -> None: ...

    async def unload_adapter(self, name: str) -> None: ...

    async def reload_weights(self, version: VersionReader) -> None:
        """Replaces the sampler's own weights, and drops what it has cached. Requests under way go on."""

    async def progress(self) -> float | None:
        """Returns a count that rises while tokens are made, or None if that is not known."""

    def require_alive(self) -> None:
        """Raises SamplerBroken if the sampler has died."""

    async def close(self) -> None: ...
