"""Distributes a step's sequences over the ranks by token count, in micro-batches with sequence packing or padding."""

import heapq
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, chain, pairwise
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from finetune_worker.data.layout import SequenceLayout
from finetune_worker.data.media.items import MediaKind
from finetune_worker.data.rows import Row, TokenSequence, count_tokens

if TYPE_CHECKING:
    from finetune_worker.data.media.processor import PreparedMedia

# A picture or a clip as the processor has prepared it, or else a frozen encoder's outputs for it.
MediaItem: TypeAlias = "PreparedMedia | dict[str, Tensor]"

# A GPU takes about as long for a micro-batch of this many tokens as the host takes to launch one.
_TOKENS_WORTH_A_MICRO_BATCH = 1600


class PlacedMedia(NamedTuple):
    """A picture or a clip in a sequence of a micro-batch."""

    kind: MediaKind
    key: str
    # The tokens of its span.
    ids: NDArray[np.int32]
    # The sequence's index in the micro-batch, and where the span starts in that sequence.
    sequence: int
    start: int
    # Where the span starts in the micro-batch's `ids`. Sequences that have it in a shared prefix agree on this.
    at: int


@dataclass(frozen=True)
class MicroBatch:
    """The tokens of one forward and backward pass. A step accumulates the gradients of its micro-batches."""

    ids: Tensor
    layout: SequenceLayout
    # The position of each token in its own sequence.
    positions: Tensor
    # These apply the loss mask: the indices in `ids` that predict a supervised token, and those tokens, sequence by
    # sequence.
    predictors: Tensor
    targets: Tensor
    # `owners` has each target's sequence in this micro-batch, and `numbers` has each sequence's index in the step.
    owners: Tensor
    numbers: Tensor
    # The weight is 0 for a dummy micro-batch, which a rank runs only because other ranks have one more.
    weight: float = 1.0
    # The pictures and clips, sequence by sequence. `with_media` adds their values.
    media: tuple[PlacedMedia, ...] = ()
    media_items: Mapping[str, MediaItem] = field(default_factory=dict)
    stand_ins: Mapping[MediaKind, MediaItem] = field(default_factory=dict)
    # Under context parallelism, the tokens that this rank computes, and where their targets are among `targets`.
    share: "MicroBatch | None" = None
    share_places: Tensor | None = None

    @classmethod
    def of(
        cls, sequences: Sequence[TokenSequence], packed: bool, numbers: Sequence[int] = (), weight: float = 1.0
    ) -> "MicroBatch":
        """Builds a micro-batch in host memory.

        A `packed` one ends each sequence at its last prediction, and holds a shared prefix only once.
        """
        supervised = [np.flatnonzero(sequence.supervised) for sequence in sequences]
        pairs = list(zip(sequences, supervised, strict=True))
        inputs = [sequence.ids[: _needed_length(sequence, indices) if packed else None] for sequence, indices in pairs]
        layout = SequenceLayout.of(_told_apart_by_media(sequences, inputs), share_prefixes=packed)
        ids, positions = _concatenate(inputs), _concatenate([np.arange(len(part)) for part in inputs])
        predictors = _concatenate(
            [indices + (start - 1) for indices, start in zip(supervised, layout.bounds.tolist(), strict=False)]
        )
        if layout.expand_index is not None:
            predictors = layout.expand_index[predictors]
        targets = _concatenate([sequence.ids[indices] for sequence, indices in pairs])
        owners = _concatenate([np.full(len(indices), index) for index, indices in enumerate(supervised)])
        numbered = torch.tensor(numbers or range(len(sequences)))
        return cls(
            layout.deduplicate(ids),
            layout,
            layout.deduplicate(positions),
            predictors,
            targets,
            owners,
            numbered,
            weight,
            _place_media(sequences, layout),
        )

    @property
    def media_kinds(self) -> dict[str, MediaKind]:
        """The kind of each distinct picture and clip, by its key."""
        return {placed.key: placed.kind for placed in self.media}

    def with_media(
        self, items: Mapping[str, MediaItem], stand_ins: Mapping[MediaKind, MediaItem] | None = None
    ) -> "MicroBatch":
        """Adds the value of each picture and clip, from `items` by key. The forward pass moves them to the device.

        If the micro-batch has no item of a kind, its stand-in runs through the encoder and the projector without any
        effect on the result, so that this rank takes part in their collectives.
        """
        return replace(self, media_items={key: items[key] for key in self.media_kinds}, stand_ins=stand_ins or {})

    def sum_by_sequence(self, of_targets: Tensor) -> Tensor:
        """Sums a value of each target by sequence.

        It uses fp64, since such sums are large and their differences small.
        """
        return of_targets.new_zeros(len(self.numbers), dtype=torch.float64).index_add(
            0, self.owners, of_targets.double()
        )

    def to(self, device: torch.device) -> "MicroBatch":
        share = self.share.to(device) if self.share else None
        return _to_device(replace(self, layout=_to_device(self.layout, device), share=share), device)


def _needed_length(sequence: TokenSequence, supervised: NDArray[np.intp]) -> int:
    # A sequence keeps at least two tokens, because some models treat a single token as a step of generation.
    length = int(supervised.max(initial=2))
    return max([length, *(span.end for span in sequence.media if span.start < length)])


def _told_apart_by_media(
    sequences: Sequence[TokenSequence], inputs: Sequence[NDArray[np.int32]]
) -> list[NDArray[np.int32]]:
    """Gives each distinct picture or clip a token of its own, since different ones have the same placeholders."""
    tokens: dict[str, int] = {}
    told_apart = []
    for sequence, ids in zip(sequences, inputs, strict=True):
        told_apart.append(ids.copy() if sequence.media else ids)
        for span in sequence.media:
            told_apart[-1][span.start : span.end] = tokens.setdefault(span.key, -1 - len(tokens))
    return told_apart


def _place_media(sequences: Sequence[TokenSequence], layout: SequenceLayout) -> tuple[PlacedMedia, ...]:
    return tuple(
        PlacedMedia(
            span.kind, span.key, sequence.ids[span.start : span.end], index, span.start, layout.place(index, span.start)
        )
        for index, sequence in enumerate(sequences)
        for span in sequence.media
        if span.start < layout.lengths[index]
    )


def _concatenate(arrays: Sequence[NDArray[Any]]) -> Tensor:
    return torch.from_numpy(np.concatenate(arrays, dtype=np.int64))


def _to_device(holder: Any, device: torch.device) -> Any:
    if device.type == "cpu":
        return holder
    tensors = {name: value for name, value in vars(holder).items() if isinstance(value, Tensor)}
    return replace(holder, **{name: to_device(value, device) for name, value in tensors.items()})


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Moves a tensor to a GPU from pinned memory, so that the host does not wait."""
    if device.type == "cpu" or tensor.is_cuda:
        return tensor
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)


class _Bundle(NamedTuple):
    """A bundle of sequences that have to be in the same micro-batch."""

    tokens: int
    numbers: range
    longest: int


def micro_batches(
    rows: Sequence[Row], rank: int, ranks: int, max_tokens: int, whole_rows: bool = False, pads_up_to: int = 0
) -> list[MicroBatch]:
    """Returns this rank's micro-batches of a step, in host memory.

    Sharded engines run collectives in every micro-batch, so a rank with fewer than the others gets dummy ones that add
    no loss.

    A micro-batch holds at most `max_tokens`, or else one sequence, or with `whole_rows` one row. If `max_tokens` is 0,
    nothing is packed. With `pads_up_to`, sequences up to that length are padded instead of packed, and the padding
    counts as tokens.
    """
    sequences = list(chain(*rows))
    bounds = accumulate(map(len, rows), initial=0) if whole_rows else range(len(sequences) + 1)
    bundles = [
        _Bundle(count_tokens(sequences[start:end]), range(start, end), max(map(len, sequences[start:end])))
        for start, end in pairwise(bounds)
    ]
    bundles_by_rank = _balance(sorted(bundles, key=lambda bundle: -bundle.tokens), ranks)
    numbers_by_rank = [
        _split_for_padding(own, max_tokens, pads_up_to) if pads_up_to else _pack(own, max_tokens)
        for own in bundles_by_rank
    ]
    packs = max_tokens > 0 and not pads_up_to
    batches = [MicroBatch.of([sequences[at] for at in numbers], packs, numbers) for numbers in numbers_by_rank[rank]]
    if missing := max(map(len, numbers_by_rank)) - len(batches):
        dummy = TokenSequence(_without_media(sequences[0])[:2], np.array([False, True]))
        batches += [MicroBatch.of([dummy] * len(bundles[0].numbers), packed=False, weight=0.0)] * missing
    return batches


def _without_media(sequence: TokenSequence) -> NDArray[np.int32]:
    """Returns at least two of a sequence's tokens, and none that a model would take for a picture's or a clip's."""
    if not sequence.media:
        return sequence.ids
    spans = np.concatenate([np.arange(span.start, span.end) for span in sequence.media])
    return np.resize(np.delete(sequence.ids, spans), 2)


def _pack(bundles: list[_Bundle], max_tokens: int) -> list[list[int]]:
    """Packs the bundles first-fit into few micro-batches, and returns the sequence numbers of each.

    The micro-batches are then balanced if that fits, since equal ones take less memory and none is too small to be
    fast.
    """
    filled: list[list[_Bundle]] = []
    room: list[int] = []
    for bundle in bundles:
        index = next((index for index, free in enumerate(room) if free >= bundle.tokens), len(room))
        if index == len(room):
            filled.append([])
            room.append(max_tokens)
        filled[index].append(bundle)
        room[index] -= bundle.tokens
    balanced = _balance(bundles, len(filled))
    fits = all(len(part) == 1 or sum(bundle.tokens for bundle in part) <= max_tokens for part in balanced)
    return [[number for bundle in part for number in bundle.numbers] for part in (balanced if fits else filled)]


def _split_for_padding(bundles: list[_Bundle], max_tokens: int, pads_up_to: int) -> list[list[int]]:
    """Sorts the bundles by length, and starts a new micro-batch wherever that saves more padding than it costs."""
    bundles = sorted(bundles, key=lambda bundle: -bundle.longest)
    before = list(accumulate((len(bundle.numbers) for bundle in bundles), initial=0))
    # For the bundles from each index on, this holds the least cost in tokens and where the first micro-batch then ends.
    best = {len(bundles): (0, 0)}
    for start, first in reversed(list(enumerate(bundles))):
        rows = max_tokens // first.longest if first.longest <= pads_up_to else 0
        last_end = max(start + 1, bisect_right(before, before[start] + rows) - 1)
        best[start] = min(
            (_TOKENS_WORTH_A_MICRO_BATCH + (before[end] - before[start]) * first.longest + best[end][0], end)
            for end in range(start + 1, last_end + 1)
        )
    cuts = [0]
    while cuts[-1] < len(bundles):
        cuts.append(best[cuts[-1]][1])
    return [[number for bundle in bundles[start:end] for number in bundle.numbers] for start, end in pairwise(cuts)]


def _balance(largest_first: list[_Bundle], count: int) -> list[list[_Bundle]]:
    parts: list[list[_Bundle]] = [[] for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for bundle in largest_first:
        load, index = loads[0]
        heapq.heapreplace(loads, (load + bundle.tokens, index))
        parts[index].append(bundle)
    return parts
