"""The forward pass with media, for a family whose encoder runs apart from the rest.

Its sequences can be packed, and a picture that several of them have is encoded and projected once.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from finetune_worker.common.errors import InvalidModel
from finetune_worker.data.micro_batches import MediaItem, MicroBatch, PlacedMedia, to_device
from finetune_worker.models.attention.two_way import Block, TwoWayBlocks
from finetune_worker.models.media.families.base import Encoded, Family, Inputs
from finetune_worker.models.media.insertion import inserting


class SplitForward:
    """Runs a model on micro-batches with media. Each pass calls the projector once, and an encoder that trains too."""

    packing_obstacle: str | None = None

    def __init__(self, family: Family, dtype: torch.dtype) -> None:
        self._family, self._dtype = family, dtype
        names = (name for name, weight in family.model.named_parameters() if weight.requires_grad)
        self._encoder_trains = any(family.parts.of(name) == "encoder" for name in names)

    @contextmanager
    def arguments(self, batch: MicroBatch, ids: Tensor, packs: bool) -> Iterator[dict[str, Any]]:
        """Gives the arguments to call the model with, inside the block. `ids` are the batch's, as rows."""
        family, counts = self._family, {each.key: len(self._offsets(each)) for each in batch.media}
        items = [batch.media_items[key] for key in counts]
        if not items and family.kind not in batch.stand_ins:
            yield {"input_ids": ids}
            return
        features = family.project(self._encode(items, ids.device) if items else self._encode_stand_in(batch))
        if items and len(features[0]) != sum(counts.values()):
            raise InvalidModel(
                f"The processor gave {sum(counts.values())} tokens to pictures or clips for which the model's encoder "
                f"gives {len(features[0])}. Make the sizes in data.processorArgs agree with each other and the model."
            )
        places, rows = (
            to_device(torch.from_numpy(each), ids.device) for each in self._places(batch, counts, ids.shape[1], packs)
        )
        arguments: dict[str, Any] = {"input_ids": ids}
        if items and packs and family.attends_both_ways:
            arguments["two_way_blocks"] = TwoWayBlocks(self._blocks(batch), places)
        elif items:
            arguments |= self._token_arguments(batch, packs)
        # A stand-in has no rows, but stays in the graph, so the backward pass gives its modules gradients of zero.
        with inserting(family, [each.index_select(0, rows) for each in features], places):
            yield arguments

    def _encode(self, items: Sequence[MediaItem], device: torch.device) -> Encoded:
        family = self._family
        if self._encoder_trains:
            return family.encode(family.collate([_tensors(item) for item in items], device, self._dtype))
        encoded = [item if isinstance(item, dict) else family.encode_alone(item.inputs) for item in items]
        return family.join(encoded, device)

    def _encode_stand_in(self, batch: MicroBatch) -> Encoded:
        family, device = self._family, batch.ids.device
        item = batch.stand_ins[family.kind]
        if self._encoder_trains:
            return family.encode(family.collate([family.smallest(_tensors(item))], device, self._dtype))
        return self._encode([item], device)

    def _offsets(self, placed: PlacedMedia) -> NDArray[np.int64]:
        """Returns where the placeholders lie in an item's span, which may also have tokens that mark rows or ends."""
        return np.flatnonzero(placed.ids == self._family.placeholder_id)

    def _places(
        self, batch: MicroBatch, counts: dict[str, int], width: int, packs: bool
    ) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Returns the flat index of each placeholder, in rising order, and its row among the items' features."""
        first_rows = dict(zip(counts, np.cumsum([0, *counts.values()]).tolist(), strict=False))
        by_start = {each.at if packs else each.sequence * width + each.start: each for each in batch.media}
        places, rows = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        for start, placed in sorted(by_start.items()):
            places.append(start + self._offsets(placed))
            rows.append(first_rows[placed.key] + np.arange(counts[placed.key]))
        return np.concatenate(places), np.concatenate(rows)

    def _blocks(self, batch: MicroBatch) -> tuple[Block, ...]:
        """Returns each run of placeholders in a packed micro-batch, in order. A picture with crops has several."""
        blocks = []
        for _, placed in sorted({each.at: each for each in batch.media}.items()):
            positions = placed.start + self._offsets(placed)
            for run in np.split(positions, np.flatnonzero(np.diff(positions) > 1) + 1):
                blocks.append(Block(placed.sequence, int(run[0]), int(run[-1]) + 1))
        return tuple(blocks)

    def _token_arguments(self, batch: MicroBatch, packs: bool) -> dict[str, Tensor]:
        masks = [torch.zeros(length, dtype=torch.bool) for length in batch.layout.lengths]
        items: list[list[Inputs]] = [[] for _ in masks]
        for placed in batch.media:
            masks[placed.sequence][torch.from_numpy(placed.start + self._offsets(placed))] = True
            items[placed.sequence].append(_tensors(batch.media_items[placed.key]))
        by_sequence = list(map(self._family.token_arguments, masks, items))
        arguments = {}
        for name in by_sequence[0]:
            tokens_first = [each[name].movedim(-1, 0) for each in by_sequence]
            if packs:
                rows = batch.layout.deduplicate(to_device(torch.cat(tokens_first), batch.ids.device))[None]
            else:
                rows = to_device(pad_sequence(tokens_first, batch_first=True), batch.ids.device)
            arguments[name] = rows.movedim((0, 1), (-2, -1))
        return arguments


def _tensors(item: MediaItem) -> Inputs:
    return item if isinstance(item, dict) else item.inputs
