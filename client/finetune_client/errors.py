"""The client's exceptions. Each message is for the user, and says what to do."""

from typing import TYPE_CHECKING, ClassVar

if TYPE_CHECKING:
    from finetune_api.status import Status


class FinetuneError(Exception):
    """The base of every error that the client raises."""

    # The command exits with this code.
    exit_code: ClassVar[int] = 1


class InvalidArgument(FinetuneError):
    exit_code = 2


class JobFileError(InvalidArgument):
    """A job's definition, or a change to it, is unreadable or invalid."""


class AlreadyTrained(JobFileError):
    def __init__(self, name: str, field: str) -> None:
        super().__init__(name, field)

    def __str__(self) -> str:
        return (
            f"The job {self.args[0]} has begun training, so its {self.args[1]} is fixed: give this one another --name, "
            "or go on from that one with `finetune continue`."
        )


class InvalidInput(FinetuneError):
    """A file that a job names is missing or wrong, so the job was not started."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return f"{self.reason}: {self.message}"


class JobNotFound(FinetuneError):
    pass


class NoCluster(FinetuneError):
    """This machine has no kubeconfig."""


class ConnectionLost(FinetuneError):
    """The cluster or a pod did not answer, and may well do so on another try."""


class StorageError(FinetuneError):
    """A folder or a bucket has refused an operation, or did not answer."""


class EpisodeOver(FinetuneError):
    """An external agent has called the model for an episode that nothing can answer for any more."""


class JobFailed(FinetuneError):
    """A job has ended in the phase Failed. `reason` and `message` are those of its final `status`."""

    def __init__(self, name: str, status: "Status") -> None:
        super().__init__(name, status)
        self.name, self.status = name, status
        self.reason, self.message = status.reason or "", status.message or ""

    def __str__(self) -> str:
        return f"The job {self.name} has failed. {self.reason}: {self.message}"
