"""Stands in for every agent of the scale benchmark: always in attempt 1, and a step further each second."""

import asyncio
import resource
import sys
import time

from aiohttp import web

from finetune_api.messages import AGENT_PORT, Report, Resumption, RunReport
from finetune_api.status import Progress

BEGAN = time.time()


async def status(request: web.Request) -> web.Response:
    if request.query["after"] == "1":
        await asyncio.sleep(float(request.query["wait"]))
    step = int(time.time() - BEGAN) + 1
    run = RunReport(
        stage="Training",
        run_id="run",
        strategy="ddp",
        resumption=Resumption(step=0, reached_step=0, kept_seconds=0, time=BEGAN),
        progress=Progress(
            step=step, total_steps=10**6, loss=1 / step, tokens_per_second=1000, eta_seconds=10**6 - step
        ),
    )
    # As with real agents, only the leader's report changes from step to step.
    report = Report(revision=1, prepared=True, attempt=1, run=run if request.url.host == sys.argv[1] else RunReport())
    return web.json_response(text=report.to_json())


if __name__ == "__main__":
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    application = web.Application()
    application.router.add_get("/status", status)
    web.run_app(application, host=sys.argv[1:], port=AGENT_PORT, access_log=None, print=None, backlog=4096)
