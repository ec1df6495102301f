"""Tells a save where this rank's weights and moments are, while the training thread may be moving them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from finetune_worker.distributed.tensor_shards import TensorShard


class LiveState:
    """The state of the last finished step: in the engine, or in copies while the engine's memory has another use.

    The training thread copies first and switches afterwards. A save therefore never waits for that thread, whose
    copy may be stuck behind a collective with a lost peer.
    """

    def __init__(self, of_engine: Callable[[], list[TensorShard]]) -> None:
        self._of_engine = of_engine
        self._copies: list[TensorShard] | None = None
        self._readers = 0
        self._changed = threading.Condition()

    @property
    def is_in_engine(self) -> bool:
        return self._copies is None

    @contextmanager
    def reading(self) -> Iterator[list[TensorShard]]:
        """Gives the shards, as `Strategy.state` lists them, and keeps them where they are. Any thread may call it."""
        with self._changed:
            self._readers += 1
            copies = self._copies
        try:
            yield self._of_engine() if copies is None else copies
        finally:
            with self._changed:
                self._readers -= 1
                self._changed.notify_all()

    def switch_to(self, copies: list[TensorShard] | None) -> None:
        """Sends later readers to these complete copies, or with None to the engine again.

        It waits for the present readers, so that the caller may then free or overwrite what they were reading.
        """
        with self._changed:
            self._changed.wait_for(lambda: not self._readers)
            self._copies = copies
