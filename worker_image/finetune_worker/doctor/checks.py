"""Runs checks one after another, so that a hang or a crash fails only the check that has it."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from pathlib import Path

from finetune_worker.common.errors import first_line
from finetune_worker.doctor.results import CheckFailed, CheckReport, CheckResult

_SHARE_OF_ONE_CHECK = 0.25
_LOG_LINES = 60


def log_tail(log: Path, start: int = 0) -> str | None:
    return "\n".join(log.read_bytes()[start:].decode(errors="replace").splitlines()[-_LOG_LINES:]) or None


@dataclass(frozen=True)
class CheckRunner:
    # The limit is in seconds, for all the checks together.
    time_limit: float
    # The deadline is a value of `time.monotonic`.
    deadline: float
    # All processes append their output to this file.
    log: Path
    publish: Callable[[CheckReport], None]

    @property
    def seconds_for_each(self) -> float:
        return self.time_limit * _SHARE_OF_ONE_CHECK

    async def run(self, name: str, check: Callable[[], Awaitable[CheckResult]], is_optional: bool = False) -> bool:
        """Runs one check and publishes its result. Returns False if it has failed. An optional one then only warns."""
        self.publish(CheckReport(name=name, status="running"))
        began, logged = time.monotonic(), self.log.stat().st_size
        result = await self._run_with_timeout(check, min(self.seconds_for_each, self.deadline - began))
        failed, seconds = result.status == "failed", round(time.monotonic() - began, 1)
        log = log_tail(self.log, logged) if failed else None
        result = replace(result, status="warning") if failed and is_optional else result
        self.publish(CheckReport(name=name, **vars(result), seconds=seconds, log=log))
        return not failed

    def skip(self, name: str, why: str) -> None:
        self.publish(CheckReport(name=name, status="skipped", summary=why))

    async def _run_with_timeout(self, check: Callable[[], Awaitable[CheckResult]], seconds: float) -> CheckResult:
        if seconds <= 0:
            problem = f"It did not run: the earlier checks took all {self.time_limit:.0f} s. Raise --time-limit."
            return CheckResult(problem, status="failed")
        try:
            return await asyncio.wait_for(check(), seconds)
        except TimeoutError:
            problem = f"It did not end within {seconds:.0f} s. If the machine is merely slow, raise --time-limit."
        except CheckFailed as failure:
            problem = str(failure)
        except Exception as error:
            traceback.print_exc()
            problem = f"The check raised {type(error).__name__}: {first_line(error)}"
        return CheckResult(problem, status="failed")
