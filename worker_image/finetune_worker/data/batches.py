"""Deals a step's sequences to the ranks by token count, and packs them without padding."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune_worker.data.layout import Layout
from finetune_worker.data.rows import Row, TokenSequence, count_tokens


@dataclass(frozen=True)
class MicroBatch:
    ids: Tensor
    layout: Layout
    # Each token's place in its own sequence.
    positions: Tensor
    # The places in `ids` that predict a supervised token, and those tokens, sequence by sequence.
    predictors: Tensor
    targets: Tensor
    # 0 for a pass that is run only because other ranks have one more.
    weight: float = 1.0

    @classmethod
    def of(cls, sequences: Sequence[TokenSequence], packed: bool, weight: float = 1.0) -> "MicroBatch":
        """On the host. A `packed` one ends each sequence at its last prediction, and has a shared beginning once."""
        supervised = [np.flatnonzero(sequence.supervised) for sequence in sequences]
        pairs = list(zip(sequences, supervised, strict=True))
        # Some models take a single token for a step of generation.
        inputs = [sequence.ids[: places.max(initial=2) if packed else None] for sequence, places in pairs]
        layout = Layout.of(inputs, shares=packed)
        ids, positions = _joined(inputs), _joined([np.arange(len(part)) for part in inputs])
        predictors = _joined(
            [places + (start - 1) for places, start in zip(supervised, layout.bounds.tolist(), strict=False)]
        )
        if layout.places is not None:
            predictors = layout.places[predictors]
        targets = _joined([sequence.ids[places] for sequence, places in pairs])
        return cls(layout.fold(ids), layout, layout.fold(positions), predictors, targets, weight)

    def to(self, device: torch.device) -> "MicroBatch":
        return _moved(replace(self, layout=_moved(self.layout, device)), device)


def _joined(arrays: Sequence[NDArray[Any]]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))


def _moved(holder: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return holder
    tensors = {name: value for name, value in vars(holder).items() if isinstance(value, Tensor)}
    # From pinned memory, so that the host does not wait for the GPU.
    return replace(
        holder, **{name: value.pin_memory().to(device, non_blocking=True) for name, value in tensors.items()}
    )


def plan_passes(rows: Sequence[Row], ranks: int, max_tokens: int) -> list[list[Row]]:
    """For each rank, its passes. A pass holds at most `max_tokens`, or else one sequence."""
    bundles = sorted(([sequence] for row in rows for sequence in row), key=count_tokens, reverse=True)
    return [_passes(share, max_tokens) for share in _evenly(bundles, ranks)]


def _passes(bundles: list[Row], max_tokens: int) -> list[Row]:
    """As few as possible. Where they can be of one size, they take less memory and none is too small to be fast."""
    filled: list[list[Row]] = []
    room: list[int] = []
    for bundle, size in zip(bundles, map(count_tokens, bundles), strict=True):
        index = next((index for index, free in enumerate(room) if free >= size), len(room))
        if index == len(room):
            filled.append([])
            room.append(max_tokens)
        filled[index].append(bundle)
        room[index] -= size
    even = _evenly(bundles, len(filled))
    fits = all(len(part) == 1 or sum(map(count_tokens, part)) <= max_tokens for part in even)
    return [list(chain(*part)) for part in (even if fits else filled)]


def _evenly(largest_first: list[Row], count: int) -> list[list[Row]]:
    parts: list[list[Row]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for bundle in largest_first:
        load, index = loads[0]
        heapq.heapreplace(loads, (load + count_tokens(bundle), index))
        parts[index].append(bundle)
    return parts


def micro_batches(rows: Sequence[Row], rank: int, ranks: int, max_tokens: int) -> list[MicroBatch]:
    """This rank's share, on the host. Sharded engines meet in every pass, so all ranks get the same number.

    With no `max_tokens`, each is one sequence as it stands.
    """
    passes = plan_passes(rows, ranks, max_tokens)
    batches = [MicroBatch.of(sequences, packed=max_tokens > 0) for sequences in passes[rank]]
    if missing := max(map(len, passes)) - len(batches):
        filler = TokenSequence(rows[0][0].ids[:2], np.array([False, True]))
        batches += [MicroBatch.of([filler], packed=False, weight=0.0)] * missing
    return batches
