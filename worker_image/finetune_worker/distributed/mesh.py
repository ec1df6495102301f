"""Describes how an attempt's ranks divide the work. The engines and the planner all go by this."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_api.how import Parallelism
from finetune_worker.common.errors import InvalidStrategy


@dataclass(frozen=True)
class Mesh:
    """The ranks as a grid of pipeline stages, data, context and tensor ranks, and one rank's place in it.

    The last dimension varies fastest, so the ranks that communicate most are neighbours, and share a node if they can.
    """

    ranks: int
    nodes: int
    degrees: Parallelism
    rank: int = 0

    def __post_init__(self) -> None:
        if not (degrees := self.degrees).divides(self.ranks):
            raise InvalidStrategy(
                "strategy.parallelism needs a number of ranks that is a multiple of tensor * context * pipeline "
                f"({degrees.tensor * degrees.context * degrees.pipeline}) and of expert * pipeline "
                f"({degrees.expert * degrees.pipeline}), but there are {self.ranks}. Change the degrees or the workers."
                f"{degrees.advice_on_context(self.ranks)}"
            )

    @property
    def gradient_ranks(self) -> int:
        """How many ranks compute with the same weights on different tokens, and so sum their gradients.

        These are the data-parallel and the context-parallel ranks, which an engine therefore need not tell apart.
        """
        return self.ranks // (self.degrees.tensor * self.degrees.pipeline)

    @property
    def data_size(self) -> int:
        return self.gradient_ranks // self.degrees.context

    @property
    def data_rank(self) -> int:
        return self.rank // (self.degrees.tensor * self.degrees.context) % self.data_size

    @property
    def context_rank(self) -> int:
        return self.rank // self.degrees.tensor % self.degrees.context

    def replicas(self, sharding: str) -> int:
        """Returns how many whole copies of the state the ranks hold under a `strategy.fsdp.sharding`."""
        return {"hybrid": self.nodes, "none": self.ranks}.get(sharding, 1)

    def counted_once(self, value: Tensor) -> Tensor:
        """Ranks that share a micro-batch all compute its loss. This keeps the first one's, so that a sum is right."""
        return torch.zeros_like(value) if self.rank % (self.degrees.tensor * self.degrees.context) else value

    @cached_property
    def context_group(self) -> dist.ProcessGroup | None:
        """The ranks that share this one's micro-batches. The first use is a collective of all ranks."""
        if self.degrees.context == 1:
            return None
        grid = torch.arange(self.ranks).view(-1, self.degrees.context, self.degrees.tensor)
        return dist.new_subgroups_by_enumeration(grid.mT.flatten(0, 1).tolist())[0]
