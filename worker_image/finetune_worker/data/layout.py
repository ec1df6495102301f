"""Says where a micro-batch's sequences lie among its tokens. A prefix that sequences share may be stored only once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

# Prefix sharing must save this fraction of the tokens, or it would not pay for the copies that attention then makes.
_MIN_SAVING = 0.03


@dataclass(frozen=True)
class SequenceLayout:
    lengths: tuple[int, ...]
    # The cumulative lengths (cu_seqlens): where each sequence starts if they are concatenated, and where the last ends.
    bounds: Tensor
    # These are set only if prefixes are shared or the tokens are in another order. `expand_index` maps each token of
    # the concatenated sequences to its position in the micro-batch, and `deduplicate_index` maps the other way.
    expand_index: Tensor | None = None
    deduplicate_index: Tensor | None = None
    # Under context parallelism, the micro-batch's tokens are those of these ranks, one rank's after another's.
    context_group: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, sequences: Sequence[NDArray[np.int32]], share_prefixes: bool = False) -> "SequenceLayout":
        lengths = tuple(map(len, sequences))
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        if share_prefixes:
            deduplicate_index, expand_index = np.unique(_representatives(sequences, bounds), return_inverse=True)
            if len(deduplicate_index) <= len(expand_index) * (1 - _MIN_SAVING):
                indices = torch.from_numpy(expand_index), torch.from_numpy(deduplicate_index)
                return cls(lengths, torch.from_numpy(bounds), *indices)
        return cls(lengths, torch.from_numpy(bounds))

    def binding(self, window: int | None) -> int | None:
        """Returns a sliding window, or None if no sequence is long enough for it to hide a token."""
        return window if window and window < max(self.lengths) else None

    def place(self, sequence: int, position: int) -> int:
        """Returns the index in the micro-batch of a sequence's token."""
        index = int(self.bounds[sequence]) + position
        return index if self.expand_index is None else int(self.expand_index[index])

    def expand(self, states: Tensor) -> Tensor:
        """Turns states with a row for each token of the micro-batch into those of the concatenated sequences."""
        return states if self.expand_index is None else states.index_select(0, self.expand_index)

    def deduplicate(self, states: Tensor) -> Tensor:
        """Reverses `expand`, keeping one row for each token of a shared prefix."""
        return states if self.deduplicate_index is None else states.index_select(0, self.deduplicate_index)


def _representatives(sequences: Sequence[NDArray[np.int32]], bounds: NDArray[np.int32]) -> NDArray[np.int64]:
    """Returns, for each token, the index of the token that is computed for it.

    A causal model gives the tokens of equal prefixes the same states.
    """
    representatives = np.arange(bounds[-1], dtype=np.int64)
    # In sorted order, a sequence shares its longest prefix with the sequence just before it.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    for before, index in pairwise(order):
        shortest = min(len(sequences[before]), len(sequences[index]))
        differences = np.flatnonzero(sequences[before][:shortest] != sequences[index][:shortest])
        shared = differences[0] if len(differences) else shortest
        representatives[bounds[index] :][:shared] = representatives[bounds[before] :][:shared]
    return representatives
