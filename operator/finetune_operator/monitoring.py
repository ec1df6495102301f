"""Serves the operator's health probes, and Prometheus metrics about the operator and about each job."""

import asyncio
import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finetune_api.messages import WAITING_FOR_AGENT
from finetune_operator import crd_wait
from finetune_operator.controller import Controller

_JOB_LABELS = ("namespace", "name")
# Each row holds a metric's name, its help text, and its key in the flattened status.
_GAUGES = (
    ("step", "The last finished step.", "progress.step"),
    ("steps", "The steps of the whole run.", "progress.totalSteps"),
    ("loss", "The last finished step's loss.", "progress.loss"),
    ("eval_loss", "The latest loss on the held-out rows.", "evalLoss"),
    ("tokens_per_second", "The recent speed over all ranks, or 0 unless the job is running.", "speed"),
    ("goodput_ratio", "Seconds in kept steps, over the seconds since the first began.", "goodput"),
    ("world_size", "The ranks of the latest attempt.", "worldSize"),
    ("checkpoint_age_seconds", "Since the newest checkpoint was reported.", "checkpointAge"),
    ("rollout_pods", "The rollout pods that the job should have.", "rollouts.replicas"),
    ("rollout_pods_ready", "The rollout pods whose sampler takes calls.", "rollouts.ready"),
)
_COUNTERS = (
    ("preemptions", "Attempts that the cluster ended.", "preemptions"),
    ("failures", "Crashes and hangs.", "failures"),
    ("lost_steps", "Finished steps that had to be done again.", "lostSteps"),
    ("rollout_pod_restarts", "Rollout pods that were replaced after a crash or a loss.", "rollouts.restarts"),
)


class JobCollector(Collector):
    """Exports each job's status as metrics. Only the leader does, so that no job is counted twice."""

    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        is_leader = self._controller.is_leader
        yield GaugeMetricFamily("finetune_operator_leader", "Whether this replica acts.", value=is_leader)
        jobs = [(key, _flatten(status)) for key, status in self._controller.statuses()] if is_leader else []
        phases = GaugeMetricFamily(
            "finetune_job_phase", "1 for the job's phase.", labels=(*_JOB_LABELS, "phase", "reason")
        )
        for key, values in jobs:
            phases.add_metric((*key, values.get("phase", "Pending"), values.get("reason", "")), 1)
        yield phases
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, help_text, field in table:
                family = kind(f"finetune_job_{name}", help_text, labels=_JOB_LABELS)
                for key, values in jobs:
                    if values.get(field) is not None:
                        family.add_metric(key, values[field])
                yield family


def _flatten(status: dict[str, Any]) -> dict[str, Any]:
    progress, saved_at = status.get("progress", {}), status.get("lifecycle", {}).get("savedAt")
    is_training = status.get("phase") == "Running" and status.get("reason") != WAITING_FOR_AGENT
    return {
        **status,
        **{f"rollouts.{name}": value for name, value in status.get("rollouts", {}).items()},
        **{f"progress.{name}": value for name, value in progress.items()},
        "evalLoss": status.get("evaluation", {}).get("loss"),
        "speed": progress.get("tokensPerSecond") if is_training else 0,
        "checkpointAge": saved_at and time.time() - datetime.fromisoformat(saved_at).timestamp(),
    }


async def serve(controller: Controller, has_crd: asyncio.Event, address: str | None, port: int) -> web.AppRunner:
    REGISTRY.register(JobCollector(controller))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(_: web.Request) -> web.Response:
        # An answer proves that the event loop runs. The API server is not checked, since a restart would not fix it.
        return web.Response(text="ok")

    async def readiness(_: web.Request) -> web.Response:
        return web.Response(text="ok") if has_crd.is_set() else web.Response(text=crd_wait.MISSING, status=503)

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health), web.get("/readyz", readiness)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, address, port).start()
    return runner
