"""An attempt's checkpoints, over all its ranks: which to resume from, saving in the background, and retention."""

import logging
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from typing import Any

from finetune_worker import heartbeat
from finetune_worker.boxes import Box, Shape
from finetune_worker.errors import CheckpointsDamaged
from finetune_worker.group import Channel, Group
from finetune_worker.run_folder import metrics
from finetune_worker.run_folder.checkpoint_reader import CheckpointReader
from finetune_worker.run_folder.checkpoint_writer import Stage, WrittenShare, cut_up, place_of, share_out, state_shapes
from finetune_worker.run_folder.fence import Fence
from finetune_worker.run_folder.manifest import (
    CheckpointName,
    Damage,
    Manifest,
    StoredFile,
    StoredTensor,
    checksum,
    list_checkpoints,
)
from finetune_worker.run_folder.store import Store

log = logging.getLogger(__name__)


class Checkpoints:
    """Every rank calls the same methods in the same order."""

    def __init__(
        self,
        store: Store,
        fence: Fence,
        group: Group,
        run_id: str,
        trainable: Mapping[str, Shape],
        keep: int,
        announce: Callable[..., None],
    ) -> None:
        self._store, self._fence, self._group, self._run_id = store, fence, group, run_id
        self._shapes, self._keep, self._announce = state_shapes(trainable), keep, announce
        self._libraries = {name: version(name) for name in ("torch", "transformers", "peft")}
        self._channel = Channel()
        self._thread = ThreadPoolExecutor(max_workers=1)
        self._pending: Future[None] | None = None
        self._share: list[int] = []
        self._stage: Stage | None = None
        self._newest: CheckpointName | None = None
        self._damaged: set[CheckpointName] = set()
        self._idle_since = time.monotonic()

    @property
    def newest(self) -> CheckpointName:
        assert self._newest, "nothing has been loaded or saved"
        return self._newest

    def restore(self, state: list[Box], expected: bool) -> CheckpointReader | None:
        """Fills `state` from the newest checkpoint that is whole. None means that the run has none yet."""
        problems: list[str] = []
        for name in self._group.control.from_leader(self._complete):
            reader, damage = None, None
            try:
                reader = CheckpointReader(self._store, name)
                if self._group.leads:
                    reader.check_files()
                if reader.manifest.run_id != self._run_id:
                    raise Damage("it belongs to another run")
                reader.fill(state)
            except Damage as error:
                damage = str(error)
            if not (damage := next(filter(None, self._group.control.exchange(damage)), None)):
                self._announce(checkpoint=name.saved_in(self._store), warning=self._warn_of(problems, name))
                self._newest = name
                self._idle_since = time.monotonic()
                return reader
            self._damaged.add(name)
            problems.append(f"{name.folder} is damaged: {damage}")
        if problems or expected:
            raise CheckpointsDamaged(
                f"No checkpoint in {self._store.uri()} can be loaded ({'; '.join(problems) or 'all are gone'}). "
                "Restore one from a backup, or start again under a new job name."
            )
        return None

    def idle_seconds(self) -> float:
        """Since the end of the last save. Raises whatever made that save fail."""
        if self._pending and not self._pending.done():
            return 0.0
        self.wait()
        return time.monotonic() - self._idle_since

    def save(self, step: int, updates: int, extra: dict[str, Any], state: list[Box], history: bytes) -> None:
        self.wait()
        with heartbeat.during(f"saving step {step}"):
            boxes = cut_up(state)
            if self._stage is None:
                places = self._group.control.gather([place_of(box) for box in boxes])
                self._share = self._group.control.scatter(share_out(places, self._shapes) if places else None)
                self._stage = Stage([boxes[index] for index in self._share])
            self._stage.take([boxes[index] for index in self._share])
        manifest = Manifest(run_id=self._run_id, step=step, updates=updates, libraries=self._libraries, extra=extra)
        self._pending = self._thread.submit(self._write, self._stage, manifest, history)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            with heartbeat.during("writing a checkpoint"):
                pending.result()

    def _write(self, stage: Stage, manifest: Manifest, history: bytes) -> None:
        name = CheckpointName(manifest.step, self._fence.writer)
        self._fence.check()
        shares = self._channel.gather(stage.write(self._store, name.folder, f"rank-{self._group.rank:05}.safetensors"))
        if self._group.leads:
            self._commit(name, manifest, shares, history)
            self._announce(checkpoint=name.saved_in(self._store))
            self._prune()
        self._idle_since = time.monotonic()

    def _commit(self, name: CheckpointName, manifest: Manifest, shares: list[WrittenShare], history: bytes) -> None:
        self._store.write(f"{name.folder}/{metrics.FILE}", history)
        size = len(history)
        manifest.files = {metrics.FILE: StoredFile(size=size, head_size=size, head_checksum=checksum(history))}
        manifest.tensors = {tensor: StoredTensor(shape=shape) for tensor, shape in self._shapes.items()}
        for share in shares:
            manifest.files |= share.files
            for tensor, box in share.boxes:
                manifest.tensors[tensor].boxes.append(box)
        self._fence.check()
        self._store.write(name.manifest, manifest.encode())
        self._newest = name

    def _prune(self) -> None:
        kept = 0
        for name in list_checkpoints(self._store):
            # Ranks of this attempt may already be writing the next one.
            if name.writer >= self._fence.writer and name > self.newest:
                continue
            usable = name <= self.newest and name not in self._damaged and self._store.exists(name.manifest)
            if usable and kept < self._keep:
                kept += 1
            else:
                self._fence.check()
                # The manifest goes first, so that a kill leaves an incomplete folder and not a damaged checkpoint.
                self._store.remove(name.manifest)
                self._store.remove(name.folder)

    def _complete(self) -> list[CheckpointName]:
        complete = []
        for name in list_checkpoints(self._store):
            if self._store.exists(name.manifest):
                complete.append(name)
            else:
                log.warning("Skipping %s, which is incomplete: it has no manifest.json.", name.folder)
        return complete

    def _warn_of(self, problems: list[str], loaded: CheckpointName) -> str | None:
        if not problems or not self._group.leads:
            return None
        warning = f"Checkpoint {'; '.join(problems[:5])}. Falling back to step {loaded.step}."
        log.warning("%s", warning)
        return warning
