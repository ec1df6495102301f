"""The node agent's report, and the read-only endpoint that serves it."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from aiohttp import web

from finetune_api.messages import MAX_MESSAGE_LENGTH, PROGRESS_FIELDS, Report, RunReport

_MAX_WAIT_SECONDS = 60
_TERMINATION_MESSAGE_BYTES = 4096


class StatusServer:
    def __init__(self, redact: Callable[[str], str]) -> None:
        self.report = Report()
        self._redact = redact
        self._changed = asyncio.Event()
        self._read = asyncio.Event()

    def post(self, **fields: Any) -> None:
        self.report = self.report.model_copy(update={**fields, "revision": self.report.revision + 1})
        self._changed.set()
        self._changed = asyncio.Event()
        self._read.clear()

    def post_run(self, run: RunReport) -> None:
        before = self.report.run
        if any(getattr(run, name) != getattr(before, name) for name in RunReport.model_fields.keys() - PROGRESS_FIELDS):
            self.post(run=run)
        else:
            self.report = self.report.model_copy(update={"run": run})

    def published(self, brief: bool = False) -> str:
        """The report as it leaves the pod. A `brief` one fits in a termination message."""
        report = self.report.model_copy(deep=True)
        report.run.notices = [] if brief else report.run.notices
        for notice in report.run.notices:
            notice.message = self._redact(notice.message)[:MAX_MESSAGE_LENGTH]
        for outcome in filter(None, (report.outcome, report.run.waiting)):
            outcome.message = self._redact(outcome.message)
        if brief and len(report.to_json().encode()) > _TERMINATION_MESSAGE_BYTES:
            report.run.evaluation = None
        return report.to_json()

    async def until_read(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._read.wait(), seconds)

    def application(self) -> web.Application:
        application = web.Application()
        application.router.add_get("/status", self._serve)
        return application

    async def _serve(self, request: web.Request) -> web.StreamResponse:
        try:
            after, wait = int(request.query.get("after", -1)), float(request.query.get("wait", 0))
        except ValueError:
            raise web.HTTPBadRequest(text="after and wait are numbers") from None
        if after == self.report.revision:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(_MAX_WAIT_SECONDS, wait))
        report = self.report
        response = web.json_response(text=self.published())
        # The operator may have stopped waiting, and then asks again.
        with suppress(ConnectionError):
            await response.prepare(request)
            await response.write_eof()
            if report.revision == self.report.revision:
                self._read.set()
        return response
