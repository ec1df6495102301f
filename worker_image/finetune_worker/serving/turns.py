"""The completions of one episode as a tree, in which each goes on from its parent's tokens."""

import hashlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from finetune_worker.data.rows import Message
from finetune_worker.run.episodes import NO_LABEL, SampledSequence


class Fingerprint(NamedTuple):
    """Stands for a transcript, since keeping each call's would take memory that grows with the square of its length."""

    length: int
    digest: bytes

    @classmethod
    def of(cls, data: bytes) -> "Fingerprint":
        return cls(len(data), hashlib.sha256(data).digest())

    def starts(self, data: bytes) -> bool:
        return Fingerprint.of(data[: self.length]) == self


@dataclass(eq=False)
class Turn:
    parent: "Turn | None"
    # The prompt's tokens after the parent's, and the tokens that were sampled.
    context: array
    sampled: array
    logprobs: array
    # The number of tokens from the sequence's start through this turn.
    length: int
    # The call's number and the choice's index.
    order: tuple[int, int]
    # Whether the prompt was built on the parent's tokens. Otherwise it only happens to start with them.
    is_continued: bool = False
    # For a chat: the text of the prompt, and the answer with its place among the messages.
    prompt: Fingerprint | None = None
    message: Message = field(default_factory=dict)
    position: int = 0
    # The answer with its special tokens, through its stop token if it has one.
    text: str = ""

    def lineage(self) -> list["Turn"]:
        """Lists the turns of the sequence, from its first through this one."""
        turns = [self]
        while parent := turns[-1].parent:
            turns.append(parent)
        return turns[::-1]

    def ids(self) -> list[int]:
        ids = array("i")
        for turn in self.lineage():
            ids += turn.context + turn.sampled
        return ids.tolist()


class PrefixIndex:
    """Finds the turn whose bytes are the longest start of others, in one pass over those."""

    def __init__(self) -> None:
        self._turns: dict[Fingerprint, Turn] = {}

    def add(self, data: bytes, turn: Turn) -> None:
        self._turns[Fingerprint.of(data)] = turn

    def longest(self, data: bytes) -> tuple[Turn | None, int]:
        """Also returns the length of that start."""
        found: tuple[Turn | None, int] = None, 0
        digest, position = hashlib.sha256(), 0
        for length in sorted({known.length for known in self._turns if known.length <= len(data)}):
            digest.update(data[position:length])
            position = length
            if turn := self._turns.get(Fingerprint(length, digest.digest())):
                found = turn, length
        return found


def sequences_of(turns: Sequence[Turn]) -> Iterator[SampledSequence]:
    """Yields a sequence for each turn that none goes on from. A turn has its labels in the first that holds it."""
    parents, labelled = {turn.parent for turn in turns}, set[Turn]()
    for last in sorted((turn for turn in turns if turn not in parents), key=lambda turn: turn.order):
        labels, logprobs = list[int](), list[float]()
        for turn in last.lineage():
            if turn not in labelled:
                labelled.add(turn)
                labels += [NO_LABEL] * (turn.length - len(turn.sampled) - len(labels)) + turn.sampled.tolist()
                logprobs += turn.logprobs
        yield SampledSequence(ids=last.ids(), labels=labels, log_probs=logprobs)
