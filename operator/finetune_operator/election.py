"""Chooses the replica that acts. Two at once would do no harm, as every pass writes the status before it acts.

The client library's election cannot create its Lease in release 37, and ends at the first refused connection.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NoReturn

import aiohttp

from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.manifests import Manifest

log = logging.getLogger(__name__)

_LEASE_SECONDS, _RETRY_SECONDS, _TRY_SECONDS = 12, 2, 4
# With one more pause and try, this stays within the lease.
_RENEW_SECONDS = _LEASE_SECONDS - _RETRY_SECONDS - _TRY_SECONDS
_CALL_ERRORS = (ApiError, aiohttp.ClientError, TimeoutError)


class Lease:
    def __init__(self, kube: Kube, namespace: str, name: str, identity: str) -> None:
        self._kube, self._name, self._identity = kube.with_its_own_queue(), name, identity
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._seen: Manifest | None = None
        # By this replica's own clock, which need not agree with the holder's.
        self._seen_since, self._renewed_at = 0.0, -math.inf

    async def hold(self) -> bool:
        """Takes or renews it. False if another replica has it, or may have by now."""
        began = time.monotonic()
        try:
            is_ours = await asyncio.wait_for(self._claim(), _TRY_SECONDS)
            self._renewed_at = began if is_ours else -math.inf
        except _CALL_ERRORS as error:
            if not isinstance(error, ApiError) or error.status != 409:
                log.warning("The lease cannot be read or renewed: %r", error)
        return time.monotonic() - self._renewed_at < _RENEW_SECONDS

    async def release(self) -> None:
        """Spares the next leader the wait."""
        path = f"{self._leases}/{self._name}"
        with suppress(*_CALL_ERRORS):
            async with asyncio.timeout(_TRY_SECONDS):
                if (lease := await self._kube.find(path)) and lease["spec"].get("holderIdentity") == self._identity:
                    await self._kube.call("PUT", path, lease | {"spec": {}})

    async def _claim(self) -> bool:
        path = f"{self._leases}/{self._name}"
        lease = await self._kube.find(path)
        spec = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": _LEASE_SECONDS,
            "renewTime": datetime.now(UTC).isoformat(timespec="microseconds"),
        }
        if not lease:
            await self._kube.call("POST", self._leases, {"metadata": {"name": self._name}, "spec": spec})
            return True
        if lease["spec"] != self._seen:
            self._seen, self._seen_since = lease["spec"], time.monotonic()
        is_anothers = lease["spec"].get("holderIdentity") not in (None, "", self._identity)
        if is_anothers and time.monotonic() - self._seen_since < _LEASE_SECONDS:
            return False
        await self._kube.call("PUT", path, lease | {"spec": spec})
        return True


async def stand_for_election(lease: Lease, lead: Callable[[], Coroutine[Any, Any, None]]) -> NoReturn:
    """Runs `lead` for each term that this replica wins, and cancels it when the term ends."""
    try:
        while True:
            while not await lease.hold():
                await asyncio.sleep(_RETRY_SECONDS)
            async with asyncio.TaskGroup() as tasks:
                term = tasks.create_task(lead())
                while await lease.hold():
                    await asyncio.sleep(_RETRY_SECONDS)
                term.cancel()
            log.warning("This replica no longer leads.")
    finally:
        await lease.release()
