"""A job's workers as pods."""

import asyncio
import logging
from dataclasses import replace
from datetime import UTC, datetime

from finetune_api import API_VERSION, KIND, PLURAL
from finetune_api.job import FineTuneJob, Metadata
from finetune_api.messages import AGENT_PORT, ASSIGNMENT_ANNOTATION, MAX_MESSAGE_LENGTH
from finetune_api.status import Cause, Status
from finetune_operator.backends.agents import Agents
from finetune_operator.backends.kube import ApiError, Kube
from finetune_operator.lifecycle.decision import Action, Assign, Create, Delete, Event
from finetune_operator.lifecycle.seen import Seen
from finetune_operator.manifests import JOB_UID_LABEL, Manifest
from finetune_operator.manifests.event import job_event
from finetune_operator.manifests.pod import worker_pod
from finetune_operator.manifests.pod_status import final_report, worker_of

log = logging.getLogger(__name__)

_CONCURRENT_CALLS = 16


class PodRefused(Exception):
    """The API server will not create a pod as things stand. The next pass says why in the status."""


class ClusterBackend:
    def __init__(self, kube: Kube, agents: Agents, namespace: str, name: str, default_image: str) -> None:
        self._kube, self._agents, self._default_image = kube, agents, default_image
        self._job_path = f"/apis/{API_VERSION}/namespaces/{namespace}/{PLURAL}/{name}"
        self._core_path = f"/api/v1/namespaces/{namespace}"
        self._refusal: Cause | None = None

    async def read(self) -> Manifest | None:
        try:
            return await self._kube.call("GET", self._job_path)
        except ApiError as error:
            if error.status != 404:
                raise
            return None

    async def observe(self, job: FineTuneJob) -> Seen:
        # Read live, so that a pod that is not listed is known to be gone, whatever a watch has missed.
        listed = await self._kube.call(
            "GET", f"{self._core_path}/pods", labelSelector=f"{JOB_UID_LABEL}={job.metadata.uid}"
        )
        pods = {pod["metadata"]["name"]: pod for pod in listed["items"]}
        workers = [worker_of(pod) for pod in pods.values()]
        agents, state = self._agents, job.status.lifecycle
        wanted = {*state.roster, *(state.group.members if state.group else ())}
        agents.follow(
            {
                w.name: (w.address, AGENT_PORT)
                for w in workers
                if w.name in wanted and w.state == "running" and w.address
            }
        )
        agents.remember_only(wanted)
        agents.reports |= {name: report for name, pod in pods.items() if (report := final_report(pod))}
        return Seen(
            {w.name: replace(w, obstacle=w.obstacle or agents.unreachable.get(w.name)) for w in workers},
            dict(agents.reports),
            self._refusal,
            self._default_image,
        )

    async def record(self, job: FineTuneJob, status: Status) -> None:
        await self.write_status(job.metadata, status)

    async def write_status(self, job: Metadata, status: Status) -> None:
        metadata = {"name": job.name, "namespace": job.namespace, "resourceVersion": job.resource_version}
        body = {"apiVersion": API_VERSION, "kind": KIND, "metadata": metadata, "status": status.to_dict()}
        await self._kube.call("PUT", f"{self._job_path}/status", body)

    async def apply(self, job: FineTuneJob, actions: list[Action]) -> None:
        try:
            await self._carry_out_all(job, actions)
        except PodRefused as refusal:
            self._refusal = Cause(kind="Waiting", reason="PodRefused", message=str(refusal))
            raise
        self._refusal = None

    async def _carry_out_all(self, job: FineTuneJob, actions: list[Action]) -> None:
        # Deletions first: they free the quota that the new pods need.
        for kind in (Assign, Delete, Create):
            chosen = [action for action in actions if isinstance(action, kind)]
            for start in range(0, len(chosen), _CONCURRENT_CALLS):
                calls = (self._carry_out(job, action) for action in chosen[start : start + _CONCURRENT_CALLS])
                for error in filter(None, await asyncio.gather(*calls, return_exceptions=True)):
                    raise error

    async def announce(self, job: FineTuneJob, events: list[Event]) -> None:
        for event in events:
            log.info("%s/%s: %s", job.metadata.namespace, job.metadata.name, event.reason)
            try:
                await self._kube.call(
                    "POST", f"{self._core_path}/events", job_event(job.metadata, event, datetime.now(UTC))
                )
            except ApiError as error:
                log.warning("An event was not recorded: %s", error)

    async def _carry_out(self, job: FineTuneJob, action: Action) -> None:
        pods = f"{self._core_path}/pods"
        try:
            match action:
                case Create(name, assignment, avoid):
                    pod = worker_pod(job, name, assignment, avoid)
                    await self._kube.call("POST", pods, pod, fieldValidation="Strict")
                case Assign(name, assignment):
                    patch = {"metadata": {"annotations": {ASSIGNMENT_ANNOTATION: assignment.to_json()}}}
                    await self._kube.call("PATCH", f"{pods}/{name}", patch)
                case Delete(name):
                    await self._kube.call("DELETE", f"{pods}/{name}")
        except ApiError as error:
            if isinstance(action, Create) and error.status in (400, 403, 404, 422):
                message = f"A worker's pod cannot be created: {error}"[:MAX_MESSAGE_LENGTH]
                raise PodRefused(message) from None
            # Already there, or already gone.
            if error.status != (409 if isinstance(action, Create) else 404):
                raise
