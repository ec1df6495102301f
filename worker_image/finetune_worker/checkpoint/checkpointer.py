"""Saves and restores checkpoints across the ranks of an attempt, and says when a save is due."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

from finetune_worker.checkpoint.catalog import CheckpointCatalog, SavedTrainState
from finetune_worker.checkpoint.live_state import LiveState
from finetune_worker.checkpoint.reader import CheckpointReader
from finetune_worker.checkpoint.writer import (
    StagingBuffer,
    assign_to_ranks,
    extent_of,
    split_into_chunks,
    write_rank_file,
)
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import CheckpointsDamaged
from finetune_worker.distributed.devices import SideStream
from finetune_worker.distributed.group import Group, HostCollectives
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.run import identity, metrics
from finetune_worker.run.identity import Identity
from finetune_worker.run.manifest import CheckpointName, CorruptCheckpoint
from finetune_worker.run.retention import Retention
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store

log = logging.getLogger(__name__)


class Checkpointer:
    """Every rank must call the same methods in the same order, except for `save_alone`."""

    def __init__(
        self,
        store: Store,
        fence: Fence,
        group: Group,
        run_identity: Identity,
        catalog: CheckpointCatalog,
        retention: Retention,
        state: LiveState,
        announce: Callable[..., None],
        on_commit: Callable[[CheckpointName], None],
    ) -> None:
        """Rank 0 calls `on_commit` in the thread that wrote the checkpoint."""
        self._store, self._fence, self._group, self._identity = store, fence, group, run_identity
        self.catalog, self._shapes, self._retention = catalog, catalog.shapes, retention
        self._state, self._announce, self._on_commit = state, announce, on_commit
        self._every_seconds, self._periods = retention.spec.checkpoint.every_seconds, retention.save_intervals
        self._collectives = HostCollectives()
        self._stream = SideStream(group.device)
        self._thread = ThreadPoolExecutor(max_workers=1)
        # These are the indices of the shards that this rank writes.
        with state.reading() as shards:
            self._own_indices = self._thread.submit(self._assign_to_ranks, split_into_chunks(shards))
        self._staging_buffer: Future[StagingBuffer] | None = None
        self._pending: Future[None] | None = None
        self._newest: CheckpointName | None = None
        self._idle_since = time.monotonic()

    @property
    def newest(self) -> CheckpointName:
        assert self._newest, "nothing has been loaded or saved"
        return self._newest

    def best(self, history: bytes) -> CheckpointName | None:
        return self._retention.best(self.catalog.usable(self._newest), history) if self._newest else None

    def restore(self, expected: bool) -> CheckpointReader | None:
        """Fills the state from the newest checkpoint that is whole. None means that the run has none yet."""
        control, problems = self._group.control, list[str]()
        reader = None
        for name in control.run_on_rank_0(self.catalog.complete):
            if reader := self._load(name, problems):
                self._newest = name
                break
        if not reader and (problems or expected or control.run_on_rank_0(self._fence.follows_a_save)):
            raise CheckpointsDamaged(
                f"No checkpoint in {self._store.uri()} can be loaded ({'; '.join(problems) or 'all are gone'}). "
                "Restore one from a backup, or start again under a new job name."
            )
        if self._group.leads:
            if reader:
                self._announce(checkpoint=self.newest.saved_in(self._store), warning=self._warn_of(problems))
            self.catalog.remove_incomplete()
        self._idle_since = time.monotonic()
        return reader

    def note_update(self) -> None:
        """On a GPU, makes later saves wait for the optimizer update that has just been queued."""
        self._stream.record_event()

    def is_due(self, step: int) -> bool:
        """Whether to save this step, by this rank's clock. Raises whatever made the last save fail."""
        if self._pending and not self._pending.done():
            idle_seconds = 0.0
        else:
            if self._pending:
                self._pending.result()
            idle_seconds = time.monotonic() - self._idle_since
        if self._periods or idle_seconds >= self._every_seconds / 2:
            self._make_staging_buffer()
        return idle_seconds >= self._every_seconds or any(step % period == 0 for period in self._periods)

    def save_in_background(self, train_state: SavedTrainState) -> None:
        self.wait()
        with heartbeat.during(f"saving step {train_state.step}"), self._own_shards() as shards:
            copies = self._make_staging_buffer().result().copy_from(shards)
        self._pending = self._thread.submit(self._write, copies, train_state)

    def save(self, train_state: SavedTrainState) -> None:
        """Saves a state that will not change again, which therefore needs no copy in the staging buffer."""
        self.wait()
        if self._is_new(train_state.step):
            with self._own_shards() as shards:
                self._pending = self._thread.submit(self._write, shards, train_state)
                self.wait()

    def save_alone(self, train_state: SavedTrainState) -> bool:
        """Saves without the other ranks, if this one holds the whole state. Returns whether any rank saved the step."""
        with self._state.reading() as shards:
            return self._save_alone(split_into_chunks(shards), train_state)

    def _save_alone(self, shards: list[TensorShard], train_state: SavedTrainState) -> bool:
        name, store = CheckpointName(train_state.step, self._fence.writer), self._store
        if not self._is_new(train_state.step) or store.exists(name.manifest):
            return True
        if sum(shard.view.numel() for shard in shards) < sum(map(math.prod, self._shapes.values())):
            return False
        self._fence.check()
        # Rank 0 may have died in the first step, and a checkpoint without run.json belongs to no run.
        identity.record(store, self._identity)
        try:
            store.create(f"{name.folder}/survivor.json", f'{{"rank": {self._group.rank}}}'.encode())
        except FileExistsError:
            return False
        # The files get names of their own, since the group's save of the same step may still get through.
        with heartbeat.during(f"saving step {train_state.step} alone"), self._stream.as_current():
            rank_file = write_rank_file(shards, store, name.folder, "survivor.safetensors")
        self.catalog.commit(name, train_state, [rank_file], "survivor.jsonl")
        self._announce(checkpoint=name.saved_in(store))
        log.warning("The group is broken, so this rank has saved step %d alone.", train_state.step)
        self.catalog.prune(name, train_state.history)
        return True

    def wait(self) -> None:
        if self._pending:
            with heartbeat.during("writing a checkpoint"):
                self._pending.result()

    def _is_new(self, step: int) -> bool:
        return step > (self._newest.step if self._newest else self._identity.start_step)

    def _load(self, name: CheckpointName, problems: list[str]) -> CheckpointReader | None:
        reader, damage = None, None
        try:
            reader = CheckpointReader(self._store, name)
            if self._group.leads:
                reader.check_files()
            if reader.manifest.run_id != self._identity.run_id:
                raise CorruptCheckpoint("it belongs to another run")
            with self._state.reading() as shards:
                reader.fill(shards)
        except CorruptCheckpoint as error:
            # A later attempt's retention may have deleted the checkpoint.
            self._fence.check()
            damage = str(error)
        if damage := next(filter(None, self._group.control.all_gather(damage)), None):
            self.catalog.damaged.add(name)
            problems.append(f"{name.folder} is damaged: {damage}")
            return None
        return reader

    def _assign_to_ranks(self, shards: list[TensorShard]) -> list[int]:
        extents = self._collectives.gather([extent_of(shard) for shard in shards])
        return self._collectives.scatter(assign_to_ranks(extents, self._shapes) if extents else None)

    @contextmanager
    def _own_shards(self) -> Iterator[list[TensorShard]]:
        with self._state.reading() as state:
            shards = split_into_chunks(state)
            yield [shards[index] for index in self._own_indices.result()]

    def _make_staging_buffer(self) -> Future[StagingBuffer]:
        """Allocates the buffer ahead of the first save, which would otherwise wait for the kernel to find memory."""

        def make(shards: list[TensorShard]) -> StagingBuffer:
            with self._stream.as_current():
                return StagingBuffer(shards)

        if not self._staging_buffer:
            # The thread needs only the shards' shapes, so they may move meanwhile.
            with self._own_shards() as shards:
                self._staging_buffer = self._thread.submit(make, shards)
        return self._staging_buffer

    def _write(self, shards: list[TensorShard], train_state: SavedTrainState) -> None:
        name = CheckpointName(train_state.step, self._fence.writer)
        self._fence.check()
        with self._stream.as_current():
            rank_file = write_rank_file(shards, self._store, name.folder, f"rank-{self._group.rank:05}.safetensors")
        rank_files = self._collectives.gather(rank_file)
        if self._group.leads:
            self.catalog.commit(name, train_state, rank_files, metrics.FILE)
            self._announce(checkpoint=name.saved_in(self._store))
            self.catalog.prune(name, train_state.history)
            self._on_commit(name)
        # No rank leaves before the commit: if rank 0 dies now, one of them may still save the step.
        self._collectives.barrier()
        self._newest, self._idle_since = name, time.monotonic()

    def _warn_of(self, problems: list[str]) -> str | None:
        if not problems:
            return None
        warning = f"Checkpoint {'; '.join(problems[:5])}. Falling back to step {self.newest.step}."
        log.warning("%s", warning)
        return warning
