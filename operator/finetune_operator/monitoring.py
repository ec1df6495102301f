"""The operator's endpoint: its probes, and Prometheus metrics for itself and for each job."""

import time
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from finetune_operator.controller import Controller

_JOB = ("namespace", "name")
# Each one's name, meaning and place in the status.
_GAUGES = (
    ("step", "The last finished step.", "progress.step"),
    ("steps", "The steps of the whole run.", "progress.totalSteps"),
    ("loss", "The last finished step's loss.", "progress.loss"),
    ("eval_loss", "The latest loss on the held-out rows.", "evalLoss"),
    ("tokens_per_second", "The recent speed over all ranks, or 0 unless the job is running.", "speed"),
    ("goodput_ratio", "Seconds in kept steps, over the seconds since the first began.", "goodput"),
    ("world_size", "The ranks of the latest attempt.", "worldSize"),
    ("checkpoint_age_seconds", "Since the newest checkpoint was reported.", "checkpointAge"),
)
_COUNTERS = (
    ("preemptions", "Attempts that the cluster ended.", "preemptions"),
    ("failures", "Crashes and hangs.", "failures"),
    ("lost_steps", "Finished steps that had to be done again.", "lostSteps"),
)


class JobCollector(Collector):
    def __init__(self, controller: Controller) -> None:
        self._controller = controller

    def collect(self) -> Iterator[Metric]:
        leads = self._controller.leads
        yield GaugeMetricFamily("finetune_operator_leader", "Whether this replica acts.", value=leads)
        jobs = [(key, _figures(status)) for key, status in self._controller.statuses()] if leads else []
        phases = GaugeMetricFamily("finetune_job_phase", "1 for the job's phase.", labels=(*_JOB, "phase", "reason"))
        for key, figures in jobs:
            phases.add_metric((*key, figures.get("phase", "Pending"), figures.get("reason", "")), 1)
        yield phases
        for kind, table in ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS)):
            for name, meaning, place in table:
                family = kind(f"finetune_job_{name}", meaning, labels=_JOB)
                for key, figures in jobs:
                    if figures.get(place) is not None:
                        family.add_metric(key, figures[place])
                yield family


def _figures(status: dict[str, Any]) -> dict[str, Any]:
    progress, saved_at = status.get("progress", {}), status.get("lifecycle", {}).get("savedAt")
    return {
        **status,
        **{f"progress.{name}": value for name, value in progress.items()},
        "evalLoss": status.get("evaluation", {}).get("loss"),
        "speed": progress.get("tokensPerSecond") if status.get("phase") == "Running" else 0,
        "checkpointAge": saved_at and time.time() - datetime.fromisoformat(saved_at).timestamp(),
    }


async def serve(controller: Controller, address: str | None, port: int) -> web.AppRunner:
    REGISTRY.register(JobCollector(controller))

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def health(_: web.Request) -> web.Response:
        # It is served by the loop that does the work. An API server that is away is no reason to restart.
        return web.Response(text="ok")

    application = web.Application()
    application.add_routes([web.get("/metrics", metrics), web.get("/healthz", health), web.get("/readyz", health)])
    runner = web.AppRunner(application, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, address, port).start()
    return runner
