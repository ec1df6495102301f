"""Where a pass's sequences lie among its tokens. Those that begin alike may hold that beginning once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

# A smaller saving would not pay for the copies that attention then makes.
_WORTH_SHARING = 0.03


@dataclass(frozen=True)
class Layout:
    lengths: tuple[int, ...]
    # Where each sequence would start if they lay end to end, and where the last would end.
    bounds: Tensor
    # With shared beginnings: for each token of the sequences end to end, its place in the pass, and the reverse.
    places: Tensor | None = None
    origins: Tensor | None = None

    @classmethod
    def of(cls, sequences: Sequence[NDArray[np.int32]], shares: bool = False) -> "Layout":
        lengths = tuple(map(len, sequences))
        bounds = np.cumsum([0, *lengths], dtype=np.int32)
        if shares:
            origins, places = np.unique(_stand_ins(sequences, bounds), return_inverse=True)
            if len(origins) <= len(places) * (1 - _WORTH_SHARING):
                return cls(lengths, *map(torch.from_numpy, (bounds, places, origins)))
        return cls(lengths, torch.from_numpy(bounds))

    def spread(self, states: Tensor) -> Tensor:
        """From a row for each token of the pass, to the sequences end to end."""
        return states if self.places is None else states.index_select(0, self.places)

    def fold(self, states: Tensor) -> Tensor:
        return states if self.origins is None else states.index_select(0, self.origins)


def _stand_ins(sequences: Sequence[NDArray[np.int32]], bounds: NDArray[np.int32]) -> NDArray[np.int64]:
    """For each token, the one that is computed for it: a causal model gives both the same states."""
    stand_ins = np.arange(bounds[-1], dtype=np.int64)
    # In this order, a sequence shares no more with any earlier one than with the one just before it.
    order = sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())
    for before, index in pairwise(order):
        shortest = min(len(sequences[before]), len(sequences[index]))
        differences = np.flatnonzero(sequences[before][:shortest] != sequences[index][:shortest])
        shared = differences[0] if len(differences) else shortest
        stand_ins[bounds[index] :][:shared] = stand_ins[bounds[before] :][:shared]
    return stand_ins
