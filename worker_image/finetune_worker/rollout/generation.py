"""The interface of the place where a job generates: on the trainer's own devices, or in rollout pods."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from finetune_api.messages import Outcome
from finetune_worker.common.launch import Launch
from finetune_worker.inference.base import TokenRequest, Tokens, TokenSampler
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store
from finetune_worker.strategies.base import Strategy

# This is called between long pieces of work. It never returns if an emergency checkpoint abandons the step.
Pause = Callable[[], None]


@dataclass(frozen=True)
class GenerationSetup:
    """Everything that a `Generation` is built from."""

    strategy: Strategy
    launch: Launch
    store: Store
    fence: Fence
    # Puts into the job's status what the rank is waiting for. None says that the wait is over.
    report_waiting: Callable[[Outcome | None], None]


class Generation(ABC):
    """Samples from the policy. Every rank makes the same calls in the same order, except where a method says otherwise.

    A version of the policy is known by the number of steps that have gone into it. It is made before training begins.
    """

    def __init__(self, setup: GenerationSetup) -> None:
        self.setup = setup
        # The latest version that has been published. Any thread may read it.
        self.newest = -1

    def provide(self, step: int, pause: Pause) -> None:
        """Publishes the engine's present weights as the version `step`, unless that has been done."""
        if step != self.newest:
            self.publish(step, step - self.setup.launch.spec.max_staleness, pause)
            self.newest = step

    @abstractmethod
    def publish(self, step: int, oldest_in_use: int, pause: Pause) -> None:
        """Makes the engine's present weights the version `step`, and lets go of the versions before `oldest_in_use`.

        It is called between steps, and never twice for one version. It need not wait for samplers to load the version.
        """

    def turn(self) -> AbstractContextManager[None]:
        """The ranks wait for samples inside this, so a sampler that shares their devices may have them meanwhile."""
        return nullcontext()

    @abstractmethod
    def complete(self, step: int, requests: Sequence[TokenRequest], pause: Pause) -> list[Tokens]:
        """Samples from a version, inside a turn. Every rank passes the same requests, and gets all the completions."""

    def finish(self) -> None:  # noqa: B027
        """Rank 0 alone calls this, once the run needs no more samples."""


class ConcurrentGeneration(Generation):
    """Also takes requests one by one, as agents make them."""

    @abstractmethod
    def sampler(self, step: int) -> TokenSampler:
        """Returns the sampler of a published version, on rank 0 alone and from any thread.

        A request waits until the version can be sampled. Where a sampler holds one set of weights, they may be newer.
        """

    def waited_seconds(self) -> float:
        """The total time for which no sampler was there to be asked. It does not count against an episode's timeout."""
        return 0.0
