"""Writes the engine's weights to the run folder as versions of the policy. Each rank writes shards that it holds."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Protocol

from finetune_worker.checkpoint import policy_versions
from finetune_worker.checkpoint.policy_versions import PolicyVersion
from finetune_worker.checkpoint.writer import (
    RankFile,
    StagingBuffer,
    assign_to_ranks,
    extent_of,
    split_into_chunks,
    write_rank_file,
)
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import JobError, StorageUnavailable
from finetune_worker.distributed.group import HostCollectives
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.distributed.tensor_shards import TensorShard, state_name
from finetune_worker.rollout.generation import GenerationSetup


class Subscriber(Protocol):
    """Rank 0's writing thread calls these."""

    def offer(self, step: int, oldest_in_use: int) -> None: ...

    def needs_files_of(self, step: int) -> bool: ...

    def fail(self, error: Exception) -> None: ...


class VersionPublisher:
    """Every rank must call the same methods in the same order, except for `settle`. Only rank 0 has a subscriber."""

    def __init__(self, setup: GenerationSetup, subscriber: Subscriber | None) -> None:
        self._strategy, self._store, self._fence = setup.strategy, setup.store, setup.fence
        self._subscriber, engine = subscriber, setup.strategy.setup
        self._rank = engine.group.rank
        # An adapter is small, and vLLM would round it again. Whole weights go as the forward pass reads them.
        self._precision = "fp32" if engine.model_spec.lora else engine.spec.strategy.precision
        self._shapes = {state_name("weight", name): shape for name, shape in engine.model_spec.trainable.items()}
        self._collectives = HostCollectives()
        extents = self._collectives.gather([extent_of(shard) for shard in self._held()])
        self._own_indices = self._collectives.scatter(assign_to_ranks(extents, self._shapes) if extents else None)
        self._buffer = StagingBuffer(self._own_shards(), DTYPES[self._precision])
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None
        self._stored: list[PolicyVersion] = []

    def publish(self, step: int, oldest_in_use: int, pause: Callable[[], None]) -> None:
        """Returns once the weights have been copied to the host, for which the last version must have been written."""
        with heartbeat.during(f"handing step {step} to the rollout pods"):
            while self._pending and not wait([self._pending], timeout=0.1).done:
                pause()
            if self._pending:
                self._pending.result()
            copies = self._buffer.copy_from(self._own_shards())
        self._pending = self._thread.submit(self._write, PolicyVersion(self._fence.writer, step), oldest_in_use, copies)

    def settle(self) -> None:
        """Waits for the writing to end. Whether it has succeeded no longer matters."""
        self._thread.shutdown()

    def _held(self) -> list[TensorShard]:
        with self._strategy.live_state.reading() as state:
            return split_into_chunks([shard for shard in state if shard.name in self._shapes])

    def _own_shards(self) -> list[TensorShard]:
        held = self._held()
        return [held[index] for index in self._own_indices]

    def _write(self, version: PolicyVersion, oldest_in_use: int, shards: list[TensorShard]) -> None:
        try:
            # An error is gathered too, since the other ranks are waiting for this version's samples.
            results = self._collectives.gather(self._write_own_file(version, shards))
            if self._subscriber:
                self._commit(version, results)
                self._subscriber.offer(version.step, oldest_in_use)
                self._remove_needless(self._subscriber)
        except Exception as error:
            if self._subscriber:
                self._subscriber.fail(error)
            raise

    def _write_own_file(self, version: PolicyVersion, shards: list[TensorShard]) -> RankFile | JobError:
        try:
            self._fence.check()
            return write_rank_file(shards, self._store, version.folder, f"rank-{self._rank:05}.safetensors")
        except JobError as error:
            return error
        except OSError as error:
            # A later attempt may have removed the folder.
            return StorageUnavailable(f"{self._store.uri(version.folder)} cannot be written: {error.strerror}.")

    def _commit(self, version: PolicyVersion, results: list[RankFile | JobError]) -> None:
        self._fence.check()
        rank_files = []
        for result in results:
            if isinstance(result, JobError):
                raise result
            rank_files.append(result)
        policy_versions.commit(self._store, version, self._shapes, self._precision, rank_files)
        self._stored.append(version)

    def _remove_needless(self, subscriber: Subscriber) -> None:
        if len(self._stored) == 1:
            policy_versions.remove_earlier_attempts(self._store, self._fence.writer)
        for version in self._stored[:-1]:
            if not subscriber.needs_files_of(version.step):
                self._store.remove(version.folder)
                self._stored.remove(version)
