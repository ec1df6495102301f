"""What building, resuming and finishing an attempt all need."""

from dataclasses import dataclass

from finetune_api.messages import Assignment
from finetune_api.spec import Spec
from finetune_worker.common.launch import Launch
from finetune_worker.distributed.group import Group
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.paths import Inputs
from finetune_worker.storage.store import Store
from finetune_worker.trainer.opening import OpenRun
from finetune_worker.trainer.reporter import Reporter


@dataclass(frozen=True)
class AttemptContext:
    """One rank's view of an attempt whose run folder has been opened and claimed."""

    launch: Launch
    group: Group
    store: Store
    fence: Fence
    run: OpenRun
    reporter: Reporter

    @property
    def spec(self) -> Spec:
        """The job's spec as the user wrote it, with `auto` unresolved."""
        return self.launch.spec

    @property
    def assignment(self) -> Assignment:
        return self.launch.assignment

    @property
    def inputs(self) -> Inputs:
        return Inputs.of(self.launch, self.store.retry_policy)
