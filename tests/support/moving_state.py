"""Short runs of an engine, with a watch on what a save from another thread would find while the state moves."""

import hashlib
from concurrent.futures import ThreadPoolExecutor

import torch

from finetune_worker.checkpoint.host_buffer import HostBuffer
from finetune_worker.checkpoint.writer import split_into_chunks
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.sft import loss_function
from tests.support.engines import micro_batches_on_device

IDS = [[(11 * row + 7 * place**2) % 250 for place in range(6 + row)] for row in range(5)]
ROWS = [[TokenSequence.of(ids, [place > 0 for place in range(len(ids))])] for ids in IDS]


def train_step(strategy, step):
    """Returns this rank's share of the loss, and the gradient's norm."""
    torch.manual_seed(step)
    loss = strategy.accumulate(micro_batches_on_device(strategy, ROWS[step:]), loss_function(ROWS[step:]))
    return loss.item(), strategy.update(0.01, 1.0)


def digest(shards):
    hashed = hashlib.sha256()
    for shard in split_into_chunks(shards):
        hashed.update(f"{shard.name}{shard.offsets}".encode() + shard.view.cpu().clone().numpy().tobytes())
    return hashed.hexdigest()


class Saver:
    """Reads the state from another thread, after each copy to or from the host. It changes its process for good."""

    def __init__(self, strategy):
        self._strategy, self._thread, self._found = strategy, ThreadPoolExecutor(1), []
        for name in ("copy_from", "copy_to"):
            self.look_around(HostBuffer, name)

    def look_around(self, owner, name):
        """Also reads before and after each call of this function."""
        function = getattr(owner, name)

        def watched(*arguments):
            self.look()
            result = function(*arguments)
            self.look()
            return result

        setattr(owner, name, watched)

    def look(self):
        def read():
            with self._strategy.live_state.reading() as shards:
                return digest(shards)

        self._found.append(self._thread.submit(read).result())

    def take_found(self):
        """Returns the digests of the distinct states that it has found since the last call."""
        found, self._found = set(self._found), []
        return found
