"""What the built-in sampler asks of a decoder, and the limits that all decoders keep to."""

import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from finetune_worker.inference.completion import Completion
from finetune_worker.inference.sampled_model import SampledModel
from finetune_worker.strategies.probe import TOLERANCES

# The most sequences in a forward pass. Each takes several rows of logits in fp32.
_MAX_SEQUENCES = 256
# The most prompt tokens in a forward pass, for which the sequences that are being decoded have to wait.
_PREFILL_TOKENS = {"cpu": 512, "cuda": 4096}
# However much memory is free, the cache holds no more tokens than this, or than one full context.
_CACHE_TOKENS = {"cpu": 2**15, "cuda": 2**20}
_PASSES_BEFORE_GROWING = 1000


@dataclass(frozen=True)
class CacheSize:
    context_length: int
    # Without a number of tokens, the cache takes up to this share of the memory that is free when it is made.
    tokens: int | None
    memory_share: float

    def capacity(self, device: torch.device, bytes_per_token: int) -> int:
        if self.tokens:
            return self.tokens
        wanted = max(_CACHE_TOKENS[device.type], min(self.context_length, _CACHE_TOKENS["cuda"]))
        return max(1, min(wanted, int(free_memory(device) * self.memory_share) // bytes_per_token))


class Decoder(ABC):
    """Runs forward passes for the completions that are under way, and keeps what later passes need of them."""

    def __init__(self, model: SampledModel, size: CacheSize, bytes_per_token: int) -> None:
        self._model, self._size, self._bytes_per_token = model, size, bytes_per_token
        self._capacity: int | None = None
        self._halvings = self._good_passes = 0
        # The completions of the latest forward pass, which an error in it concerns.
        self.in_pass: list[Completion] = []

    @property
    def capacity(self) -> int:
        """How many tokens the cache holds."""
        if self._capacity is None:
            self._capacity = self._size.capacity(self._model.device, self._bytes_per_token)
        return self._capacity

    @abstractmethod
    def step(self, completions: Sequence[Completion]) -> tuple[list[Completion], Tensor]:
        """Runs one forward pass for some of these, oldest first. Returns those that are due a token, with their logits.

        The caller adds that token before the next step.
        """

    @abstractmethod
    def keep_only(self, completions: Sequence[Completion]) -> None:
        """Lets go of all other completions. Every step follows a call of this with the same ones."""

    @abstractmethod
    def forget(self) -> None:
        """Drops all that was computed. Completions that go on are prefilled again."""

    def free(self) -> None:
        """Also gives the cache's memory back. The next step measures anew how much it may take."""
        self.forget()
        self._capacity = None

    def shrink(self) -> bool:
        """Halves forward passes, after one has run out of memory. If they cannot be smaller, it returns False."""
        if self._max_sequences == self._prefill_tokens == 1:
            self._halvings = 0
            return False
        self._halvings, self._good_passes = self._halvings + 1, 0
        return True

    def note_success(self) -> None:
        """Lets passes grow again in time, since what took the memory may have been a trainer's step."""
        self._good_passes += 1
        if self._halvings and self._good_passes % _PASSES_BEFORE_GROWING == 0:
            self._halvings -= 1

    @property
    def _max_sequences(self) -> int:
        return max(1, _MAX_SEQUENCES >> self._halvings)

    @property
    def _prefill_tokens(self) -> int:
        return max(1, _PREFILL_TOKENS[self._model.device.type] >> self._halvings)


def agrees(logits: Tensor, plain: Tensor, dtype: torch.dtype) -> bool:
    """Whether a decoder's logits are those of a plain forward pass, but for rounding."""
    gap = logits.float().log_softmax(1) - plain.float().log_softmax(1)
    return bool(gap.nan_to_num(0, 0, 0).abs().mean() <= TOLERANCES[dtype][0] and not logits.isnan().any())


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
    free = [int(fields["MemAvailable:"]) * 1024]
    resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    # A container sees all the node's memory, and is killed at its own limit. No limit is written as "max".
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            free.append(int(Path("/sys/fs/cgroup", name).read_text()) - resident)
    return max(0, min(free))
