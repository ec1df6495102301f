"""Chooses the replica that acts. Two at once would do no harm, as every pass writes the status before it acts."""

import asyncio
import logging
from collections.abc import Callable, Coroutine
from typing import Any, NoReturn

import aiohttp
from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from finetune_operator.backends.kube import Kube

log = logging.getLogger(__name__)

_LEASE_SECONDS, _RENEW_SECONDS, _RETRY_SECONDS = 12, 9, 2
_TRY_SECONDS = 5


class _PatientElection(LeaderElection):
    async def try_acquire_or_renew(self) -> bool:
        # The library would wait minutes for an answer, and end the election at a refused connection.
        try:
            return await asyncio.wait_for(super().try_acquire_or_renew(), _TRY_SECONDS)
        except (aiohttp.ClientError, TimeoutError) as error:
            log.warning("The lease cannot be read or renewed: %r", error)
            return False


async def stand_for_election(
    kube: Kube, namespace: str, lease: str, identity: str, lead: Callable[[], Coroutine[Any, Any, None]]
) -> NoReturn:
    """Runs `lead` for each term that this replica wins, and cancels it when the term ends."""
    lock = LeaseLock(lease, namespace, identity, kube.api)
    while True:
        await _PatientElection(Config(lock, _LEASE_SECONDS, _RENEW_SECONDS, _RETRY_SECONDS, lead, None)).run()
        log.warning("This replica no longer leads.")
