"""Brings each token to its experts and back, in place of Megatron's all-to-all dispatcher.

Without Transformer Engine, that one makes the host wait for the GPU three times in each layer's forward pass, and
copies the rows expert by expert. This one waits only under expert parallelism: once, for the sizes of the exchange.
"""

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor

from finetune_worker.models.grouped_products import Sorting


class SortingDispatcher:
    """MoELayer calls the six methods in this order. A row is a token's copy for one of its experts."""

    def __init__(self, group: dist.ProcessGroup, experts_per_token: int) -> None:
        self._group, self._per_token = group, experts_per_token

    def dispatch_preprocess(self, hidden: Tensor, is_chosen: Tensor, routing_weights: Tensor) -> tuple[Tensor, Tensor]:
        self._shape, self._rows_per_expert = hidden.shape, is_chosen.sum(0)
        chosen = is_chosen.int().topk(self._per_token, sorted=False).indices
        self._by_expert = Sorting(chosen)
        weights = routing_weights.gather(1, chosen).flatten().gather(0, self._by_expert.order)
        return self._by_expert.spread(hidden.flatten(0, -2)), weights.to(hidden.dtype)

    def token_dispatch(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        if self._group.size() == 1:
            return rows, weights
        # Both are [ranks, experts of a rank].
        sent = self._rows_per_expert.view(self._group.size(), -1)
        self._received = torch.empty_like(sent)
        dist.all_to_all_single(self._received, sent, group=self._group)
        self._sizes = torch.stack([self._received, sent]).sum(2).tolist()
        return all_to_all(self._group, rows, *self._sizes), all_to_all(self._group, weights, *self._sizes)

    def dispatch_postprocess(self, rows: Tensor, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if self._group.size() == 1:
            return rows, self._rows_per_expert, weights
        # The rows have come rank after rank, each rank's sorted by expert.
        ranks, experts = self._received.shape
        numbers = torch.arange(experts, device=rows.device).repeat(ranks)
        self._merging = Sorting(numbers.repeat_interleave(self._received.flatten(), output_size=len(rows))[:, None])
        return self._merging.spread(rows), self._received.sum(0), weights.gather(0, self._merging.order)

    def combine_preprocess(self, rows: Tensor) -> Tensor:
        return rows if self._group.size() == 1 else self._merging.collect(rows)

    def token_combine(self, rows: Tensor) -> Tensor:
        return all_to_all(self._group, rows, *reversed(self._sizes)) if self._group.size() > 1 else rows

    def combine_postprocess(self, rows: Tensor) -> Tensor:
        return self._by_expert.collect(rows).view(self._shape)
