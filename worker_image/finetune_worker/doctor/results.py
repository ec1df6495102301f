"""The doctor's options, and the results of its checks."""

from dataclasses import dataclass, field
from typing import Any, Literal

from finetune_api.base import Document

# This maps each engine to the package that it needs.
ENGINES = {
    "ddp": "torch",
    "fsdp": "torch",
    "deepspeed": "deepspeed",
    "megatron": "megatron",
    "megatron-fsdp": "megatron_fsdp",
}
# With the time to clean up, the doctor ends within 8 minutes.
TIME_LIMIT_SECONDS = 460

Status = Literal["running", "passed", "warning", "skipped", "failed"]


class DoctorOptions(Document):
    engines: list[str]
    speed: bool
    compiled: bool
    small: bool
    time_limit: int


@dataclass(frozen=True)
class CheckResult:
    """What a check's function returns."""

    summary: str
    figures: dict[str, Any] = field(default_factory=dict)
    status: Status = "passed"


class CheckFailed(Exception):
    """Ends a check as failed. The message becomes the check's summary."""


class CheckReport(Document):
    """One check as the report shows it."""

    name: str
    status: Status
    summary: str = ""
    figures: dict[str, Any] = {}
    seconds: float = 0
    # A failed check has the last lines that its processes printed.
    log: str | None = None


class DoctorReport(Document):
    passed: bool
    seconds: float
    checks: list[CheckReport]
