"""What a picture or a clip takes up in a sequence, and where its tokens lie there. This module needs no torch."""

import hashlib
import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from finetune_worker.data.media.file_kinds import NOUNS
from finetune_worker.data.media.items import MARK, MediaKind, MediaSpan
from finetune_worker.data.rows import BadRow


def key_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


@dataclass(frozen=True, eq=False)
class Footprint:
    kind: MediaKind
    key: str
    # What the processor writes in the place of the item's placeholder.
    text: str
    # The tokens of its span: those of the text, from the first control token to the last. The white space around
    # those is left out, since it may share a token with the row's own.
    ids: NDArray[np.int32]
    # The shape and the dtype of each of the processor's tensors.
    shapes: dict[str, list[int]]
    dtypes: dict[str, str]

    @property
    def values(self) -> int:
        """How many numbers the encoder gets, as pixels or as a spectrogram."""
        return sum(math.prod(shape) for name, shape in self.shapes.items() if "float" in self.dtypes[name])

    def to_bytes(self) -> bytes:
        # The text and the ids repeat one token up to thousands of times.
        return zlib.compress(json.dumps(vars(self) | {"ids": self.ids.tolist()}).encode(), level=1)

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Footprint":
        fields = json.loads(zlib.decompress(stored))
        return cls(**fields | {"ids": np.array(fields["ids"], np.int32)})


def stray_placeholder(token: str) -> BadRow:
    return BadRow(f"the text spells {token}, the placeholder of a picture or a clip, but has no file for it")


def expanded(text: str, media: Sequence[Footprint]) -> str:
    """Puts the processor's text in the place of each mark."""
    return MARK.sub(lambda found: media[int(found[1])].text, text)


def marked_in(text: str, media: Sequence[Footprint]) -> list[Footprint]:
    return [media[int(index)] for index in MARK.findall(text)]


def find_spans(ids: NDArray[np.int32], media: Sequence[Footprint]) -> tuple[MediaSpan, ...]:
    """`media` has the items that were expanded among these tokens, in their order."""
    spans: list[MediaSpan] = []
    for item in media:
        after, length = spans[-1].end if spans else 0, len(item.ids)
        starts = (after + int(at) for at in np.flatnonzero(ids[after:] == item.ids[0]))
        start = next((at for at in starts if np.array_equal(ids[at : at + length], item.ids)), None)
        if start is None:
            raise BadRow(f"the text beside a {NOUNS[item.kind]} changes its tokens")
        spans.append(MediaSpan(item.kind, item.key, start, start + length))
    return tuple(spans)
