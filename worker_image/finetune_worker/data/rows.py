"""A row of training data, before and after tokenising."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Message = dict[str, Any]


class BadRow(Exception):
    """Says what is wrong with a row. Whoever knows its file and line adds them.

    The message reaches the job's status and events, which more people may read than the data, so it quotes no cell.
    `private` may: it goes to the log only.
    """

    def __init__(self, problem: str, private: str = "") -> None:
        super().__init__(problem)
        self.private = private


@dataclass(frozen=True)
class Chat:
    messages: list[Message]
    tools: list[Any] | None = None


@dataclass(frozen=True)
class Completion:
    prompt: str
    completion: str


Example = Chat | Completion


@dataclass(frozen=True)
class TokenSequence:
    ids: NDArray[np.int32]
    # True where the model is taught to generate that token. Nothing predicts the first, so it never is.
    supervised: NDArray[np.bool_]

    @classmethod
    def of(cls, ids: list[int], supervised: list[bool]) -> "TokenSequence":
        return cls(np.array(ids, dtype=np.int32), np.array([False, *supervised[1:]])[: len(ids)])

    def __len__(self) -> int:
        return len(self.ids)


Row = list[TokenSequence]


def count_tokens(row: Row) -> int:
    return sum(map(len, row))


def count_supervised(row: Row) -> int:
    return sum(int(sequence.supervised.sum()) for sequence in row)
