"""Divides a micro-batch's tokens among context-parallel ranks, and joins the results for their targets.

The ranks take the tokens in turn, so each has as many targets as the others, wherever the loss mask is set. Only
attention needs the tokens in order, and the share's layout puts them back.
"""

import math
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.data.micro_batches import MicroBatch

# Some models treat a single token as a step of generation.
_FEWEST_TOKENS = 2


def with_share(batch: MicroBatch, group: dist.ProcessGroup) -> MicroBatch:
    """Adds this rank's share to a packed micro-batch on the host."""
    rank, ranks, tokens = group.rank(), group.size(), torch.arange(len(batch.ids))
    length = max(_FEWEST_TOKENS, math.ceil(len(tokens) / ranks))
    # These map each token to its row among the shares of all ranks, and back. A row of padding repeats the first token.
    row_of_token = tokens % ranks * length + tokens // ranks
    token_of_row = tokens.new_zeros(ranks * length).index_copy(0, row_of_token, tokens)
    whole = batch.layout
    expand_index = whole.expand(row_of_token)
    deduplicate_index = whole.deduplicate(torch.arange(len(expand_index)))[token_of_row]

    places = chosen = (batch.predictors % ranks == rank).nonzero().flatten()
    if not len(places):
        # The backward pass has to reach every rank's layers. This stand-in's result goes past the last target.
        places, chosen = torch.tensor([len(batch.targets)]), torch.tensor([0])
    own = token_of_row.view(ranks, length)[rank]
    share = replace(
        batch,
        ids=batch.ids[own],
        positions=batch.positions[own],
        layout=SequenceLayout(whole.lengths, whole.bounds, expand_index, deduplicate_index, group),
        predictors=batch.predictors[chosen] // ranks,
        targets=batch.targets[chosen],
        owners=batch.owners[chosen],
    )
    return replace(batch, share=share, share_places=places)


def of_all_targets(own: Tensor, batch: MicroBatch) -> Tensor:
    """Takes a row for each target of this rank's share, and returns one for each of the micro-batch's.

    Every rank then computes the whole loss, and its backward pass takes the gradient of its own rows.
    """
    if batch.share is None or batch.share_places is None:
        return own
    rows = own.new_zeros(len(batch.targets) + 1, *own.shape[1:]).index_copy_(0, batch.share_places, own.detach())
    dist.all_reduce(rows, group=batch.share.layout.context_group)
    return rows.index_copy(0, batch.share_places, own)[:-1]
