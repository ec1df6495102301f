"""Errors that a user can act on. They end an attempt with a message and no traceback."""

from typing import ClassVar, Literal

from finetune_api.messages import MAX_MESSAGE_LENGTH, Outcome
from finetune_api.terminal import printable

MEMORY_ADVICE = (
    "Lower strategy.microBatchTokens, set strategy.activationCheckpointing: full, shard the model with "
    "strategy.type: fsdp, or leave those to auto. If it has tried them all, add memory or nodes."
)
# The reason of the warning that a job with `strategy.compile` runs uncompiled.
NOT_COMPILED = "NotCompiled"


class JobError(Exception):
    """An error that ends an attempt. The class's name is the reason that the job's status shows."""

    kind: ClassVar[Literal["Invalid", "Waiting", "Failed", "PeerLost"]] = "Invalid"

    def outcome(self) -> Outcome:
        message = printable(str(self))[:MAX_MESSAGE_LENGTH]
        return Outcome(kind=self.kind, reason=type(self).__name__, message=message)


class InvalidData(JobError):
    pass


class InvalidModel(JobError):
    pass


class InvalidStrategy(JobError):
    pass


class StepRefused(JobError):
    """All ranks raise this together, between optimizer updates, so the last finished step can still be saved."""


class InvalidReward(StepRefused):
    pass


class InvalidAgent(StepRefused):
    pass


class InvalidMetric(StepRefused):
    pass


class InvalidCode(JobError):
    pass


class InvalidParent(JobError):
    pass


class RunMismatch(JobError):
    pass


class CheckpointsDamaged(JobError):
    pass


class Superseded(JobError):
    pass


class Diverged(JobError):
    pass


class Overtaken(JobError):
    """A later attempt of the same job has the folder, so this one is merely out of date."""

    kind = "PeerLost"


class GpuUnavailable(JobError):
    """The pod cannot use the GPUs that it asked for. A pod on another node may."""

    kind = "Failed"


class StorageUnavailable(JobError):
    kind = "Waiting"


class DataChanged(JobError):
    kind = "Waiting"


class HubUnavailable(JobError):
    kind = "Waiting"


class RequirementsUnavailable(JobError):
    kind = "Waiting"


class WaitingForJob(JobError):
    kind = "Waiting"


class CompiledCodeFailed(JobError):
    """The next attempt runs uncompiled, so this spends none of the job's failures."""

    kind = "Waiting"


class NotCompilable(Exception):
    """Says why a job with `strategy.compile` goes on uncompiled, in words that follow "because"."""


def first_line(error: BaseException) -> str:
    """Returns the first line of a library's exception, short enough to quote."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:400]
