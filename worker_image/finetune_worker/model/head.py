"""Log-probabilities of the targets, without ever holding all the logits."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CHUNK_LOGITS = {"cpu": 2**25, "cuda": 2**28}


def pick(logits: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def judge(logits: Tensor, targets: Tensor) -> Tensor:
    """[targets, 2]: each one's log-probability, and 1 if it is the likeliest token."""
    return torch.stack([pick(logits, targets), (logits.argmax(-1) == targets).float()], dim=1)


def in_chunks(score: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor, vocabulary: int) -> Tensor:
    """`score(hidden, targets)` a few rows at a time. All chunks but the last are computed again going backward."""
    rows = max(1, _CHUNK_LOGITS[hidden.device.type] // vocabulary)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    parts = [checkpoint(score, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    return torch.cat([*parts, score(*last)])
