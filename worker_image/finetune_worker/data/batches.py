"""Deals a step's sequences to the ranks by token count, and packs them without padding."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from finetune_worker.data.rows import Row, TokenSequence


@dataclass(frozen=True)
class MicroBatch:
    # The sequences, end to end.
    ids: Tensor
    lengths: tuple[int, ...]
    # Each token's place in its own sequence.
    positions: Tensor
    # The places in `ids` whose next token is supervised, and those next tokens.
    predictors: Tensor
    targets: Tensor
    # 0 for a pass that is run only because other ranks have one more.
    weight: float = 1.0

    @classmethod
    def pack(cls, sequences: Sequence[TokenSequence], device: torch.device, weight: float = 1.0) -> "MicroBatch":
        ids = np.concatenate([sequence.ids for sequence in sequences]).astype(np.int64)
        positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])
        supervised = np.flatnonzero(np.concatenate([sequence.supervised for sequence in sequences]))
        on_device = [torch.from_numpy(array).to(device) for array in (ids, positions, supervised - 1, ids[supervised])]
        return cls(on_device[0], tuple(map(len, sequences)), on_device[1], on_device[2], on_device[3], weight)


def plan_passes(rows: Sequence[Row], ranks: int, max_tokens: int) -> list[list[list[TokenSequence]]]:
    """For each rank, its passes. A pass holds at most `max_tokens`, or else one sequence."""
    passes: list[list[list[TokenSequence]]] = [[] for _ in range(ranks)]
    room: list[list[int]] = [[] for _ in range(ranks)]
    loads = [(0, rank) for rank in range(ranks)]
    for sequence in sorted((sequence for row in rows for sequence in row), key=len, reverse=True):
        load, rank = loads[0]
        heapq.heapreplace(loads, (load + len(sequence), rank))
        index = next((index for index, free in enumerate(room[rank]) if free >= len(sequence)), len(room[rank]))
        if index == len(room[rank]):
            passes[rank].append([])
            room[rank].append(max_tokens)
        passes[rank][index].append(sequence)
        room[rank][index] -= len(sequence)
    return passes


def micro_batches(
    rows: Sequence[Row], rank: int, ranks: int, max_tokens: int, device: torch.device
) -> list[MicroBatch]:
    """This rank's share. Sharded engines meet in every pass, so all ranks get the same number."""
    passes = plan_passes(rows, ranks, max_tokens)
    batches = [MicroBatch.pack(sequences, device) for sequences in passes[rank]]
    if missing := max(map(len, passes)) - len(batches):
        filler = TokenSequence(rows[0][0].ids[:2], np.array([False, True]))
        batches += [MicroBatch.pack([filler], device, weight=0.0)] * missing
    return batches
