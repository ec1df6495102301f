"""Divides work that calls the user's functions among the ranks, so that all get the results or all get the error."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import StepRefused
from finetune_worker.distributed.group import Group, HostCollectives

Item = TypeVar("Item")
Result = TypeVar("Result")


class Shares:
    def __init__(self, group: Group) -> None:
        self._group, self._collectives = group, HostCollectives()

    def map(self, work: Callable[[Sequence[Item]], list[Result]], items: Sequence[Item]) -> list[Result]:
        """Runs `work` on this rank's share of the items, and returns the results of all ranks in the items' order."""
        start, end = (len(items) * rank // self._group.size for rank in (self._group.rank, self._group.rank + 1))
        own: list[Result] | StepRefused
        try:
            own = work(items[start:end])
        except StepRefused as error:
            own = error
        with heartbeat.during(None):
            shares = self._collectives.all_gather(own)
        results: list[Result] = []
        for share in shares:
            if isinstance(share, StepRefused):
                raise share
            results += share
        return results
