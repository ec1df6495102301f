"""Words a job's progress for `kubectl get`, whose columns can show a field but cannot join or round any."""

from finetune_api.messages import WAITING_FOR_AGENT
from finetune_api.status import Status, Summary

_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def summarize(status: Status) -> Summary | None:
    if not (progress := status.progress):
        return None
    is_training = (
        status.phase == "Running" and status.reason != WAITING_FOR_AGENT and progress.step < progress.total_steps
    )
    return Summary(
        step=f"{progress.step}/{progress.total_steps}",
        loss=None if progress.loss is None else f"{progress.loss:.4g}",
        remaining=_duration(progress.eta_seconds) if is_training and progress.eta_seconds is not None else None,
    )


def _duration(seconds: int) -> str:
    """Returns the largest unit that fits and the next one, as kubectl words an age."""
    parts = []
    for unit, size in [each for each in _UNITS if each[1] <= seconds][:2]:
        count, seconds = divmod(seconds, size)
        parts.append(f"{count}{unit}" if count else "")
    return "".join(parts) or "0s"
