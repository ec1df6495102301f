"""Lists a job's pods without a load that grows with the square of the jobs.

For a live list, an API server may read every pod of the namespace from etcd, whatever the selector.
"""

import asyncio
from collections import defaultdict

from finetune_operator.backends.cache import KnownPod, PodList
from finetune_operator.backends.kube import Kube
from finetune_operator.manifests import JOB_NAME_LABEL

# More would make the URL too long.
_NAMES_IN_A_SELECTOR = 40
_PODS_IN_A_PAGE = 200


class PodLists:
    def __init__(self, kube: Kube) -> None:
        self._kube = kube
        self._turns: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        # By namespace: the jobs that wait for a list which has not begun, and that list.
        self._next: dict[str, tuple[set[str], asyncio.Task[dict[str, PodList]]]] = {}

    async def recent(self, namespace: str, job: str) -> PodList:
        """From the API server's memory, so it is cheap and may lag."""
        return (await self._list(namespace, {job}, resourceVersion="0"))[job]

    async def live(self, namespace: str, job: str) -> PodList:
        """No older than the call. A namespace has one list under way, and all who ask meanwhile share the next."""
        if namespace not in self._next:
            self._next[namespace] = set(), asyncio.create_task(self._list_in_turn(namespace))
        jobs, listing = self._next[namespace]
        jobs.add(job)
        return (await asyncio.shield(listing))[job]

    async def _list_in_turn(self, namespace: str) -> dict[str, PodList]:
        async with self._turns[namespace]:
            jobs, _ = self._next.pop(namespace)
            return await self._list(namespace, jobs, limit=str(_PODS_IN_A_PAGE))

    async def _list(self, namespace: str, jobs: set[str], **query: str) -> dict[str, PodList]:
        names = f" in ({','.join(sorted(jobs))})" if len(jobs) <= _NAMES_IN_A_SELECTOR else ""
        query["labelSelector"] = JOB_NAME_LABEL + names
        pods: dict[str, dict[str, KnownPod]] = {job: {} for job in jobs}
        while True:
            page = await self._kube.call("GET", f"/api/v1/namespaces/{namespace}/pods", None, **query)
            for pod in page["items"]:
                if (job := pod["metadata"]["labels"][JOB_NAME_LABEL]) in jobs:
                    pods[job][pod["metadata"]["name"]] = KnownPod.of(pod)
            if not page["metadata"].get("continue"):
                return {job: PodList(int(page["metadata"]["resourceVersion"]), pods[job]) for job in jobs}
            query["continue"] = page["metadata"]["continue"]
