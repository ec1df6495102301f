"""Holds a rollout pod's engine, and keeps its base model and its versions those of the job's latest attempt."""

import asyncio
import logging
import shutil
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from pathlib import Path

from finetune_worker.checkpoint.policy_versions import PolicyVersion, TrainerNote, VersionReader
from finetune_worker.common.launch import Launch
from finetune_worker.models import loaders
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.replica.base_model import BaseModel, likely_model, trainers_model
from finetune_worker.replica.engine import Engine
from finetune_worker.replica.watchdog import WatchedSampler
from finetune_worker.rollout.vllm_limits import InvalidRollouts
from finetune_worker.run.manifest import CorruptCheckpoint
from finetune_worker.serving.api import ServedModel
from finetune_worker.serving.chat_format import ChatFormat
from finetune_worker.storage import paths

log = logging.getLogger(__name__)

StartEngine = Callable[[BaseModel, ModelSpec], Awaitable[Engine]]

_UNLIMITED = 2**31 - 1


class OutdatedVersion(Exception):
    """The version is of an attempt that is not the job's latest."""


@dataclass
class _Running:
    base: BaseModel
    model_spec: ModelSpec
    engine: Engine
    sampler: WatchedSampler
    chat: ChatFormat
    # The base model has been found to be that of the attempt with this writer number.
    writer: int | None = None
    versions: set[PolicyVersion] = field(default_factory=set)

    @property
    def is_adapter(self) -> bool:
        return self.model_spec.lora is not None


class PolicyHost:
    """It belongs to one event loop. Its changes must not be cancelled, since threads and vLLM would go on with them."""

    def __init__(self, launch: Launch, start_engine: StartEngine) -> None:
        self._launch, self._start_engine = launch, start_engine
        self._store = paths.run_folder(launch)
        self.trainer: TrainerNote | None = None
        self._running: _Running | None = None
        self._changing = asyncio.Lock()
        # A start of vLLM takes minutes, so a model that it has refused is not tried again.
        self._refusal: tuple[BaseModel, InvalidRollouts] | None = None

    def models(self) -> dict[str, ServedModel]:
        """An earlier attempt's versions are not among these, since their steps may have been rolled back."""
        if not (running := self._running) or not self.trainer:
            return {}
        names = (each.served_as(running.is_adapter) for each in running.versions if each.writer == self.trainer.writer)
        return {
            name: ServedModel(name, running.chat, running.sampler, name if running.is_adapter else None)
            for name in names
        }

    async def look_for_trainer(self) -> None:
        note = await asyncio.to_thread(TrainerNote.newest, self._store)
        if note and (not self.trainer or note.writer > self.trainer.writer):
            self.trainer = note

    async def prepare(self) -> None:
        """Starts the engine on the model that the trainer is likely to have."""
        async with self._changing:
            await self._run_on(await asyncio.to_thread(likely_model, self._launch, self._store))

    async def load(self, version: PolicyVersion) -> None:
        async with self._changing:
            running = await self._match_trainer(version)
            if version in running.versions or (not running.is_adapter and any(v > version for v in running.versions)):
                return
            # A trainer that has lost sight of this pod for a while no longer knows which versions it has.
            oldest = PolicyVersion(version.writer, version.step - running.base.spec.max_staleness - 1)
            for earlier in [each for each in running.versions if running.is_adapter and each < oldest]:
                await self._unload(running, earlier)
            await self._read_into(running, version)
            running.versions = (running.versions if running.is_adapter else set()) | {version}

    async def unload(self, name: str) -> None:
        async with self._changing:
            if (running := self._running) and running.is_adapter:
                for version in [each for each in running.versions if each.served_as(is_adapter=True) == name]:
                    await self._unload(running, version)

    async def check(self) -> None:
        """Raises SamplerBroken if the pod should be replaced."""
        if running := self._running:
            try:
                await running.sampler.check(is_loading=self._changing.locked())
            except Exception:
                if running is self._running:
                    raise

    async def _match_trainer(self, version: PolicyVersion) -> _Running:
        if not (note := self.trainer) or note.writer != version.writer:
            raise OutdatedVersion(f"{version.folder} is not of the job's latest attempt.")
        if self._running and self._running.writer == note.writer:
            return self._running
        running = await self._run_on(await asyncio.to_thread(trainers_model, note, self._launch))
        running.writer = note.writer
        return running

    async def _run_on(self, base: BaseModel) -> _Running:
        if self._running and self._running.base.essentials == base.essentials:
            return self._running
        if self._refusal and self._refusal[0].essentials == base.essentials:
            raise self._refusal[1]
        await self._close()
        log.info("Loading %s in %s.", base.files.source, base.precision)
        model_spec = await asyncio.to_thread(base.model_spec)
        tokenizer = await asyncio.to_thread(loaders.load_tokenizer, base.files)
        chat = ChatFormat(tokenizer, stop_ids=(), context_length=base.context_length or _UNLIMITED)
        try:
            engine = await self._start_engine(base, model_spec)
        except InvalidRollouts as refusal:
            self._refusal = base, refusal
            raise
        sampler = WatchedSampler(engine, base.spec.failure_policy.hang_timeout_seconds)
        self._running = _Running(base, model_spec, engine, sampler, chat)
        return self._running

    async def _close(self) -> None:
        if running := self._running:
            log.info("The trainer has another model or precision than the one that was loaded here.")
            self._running = None
            await running.engine.close()

    async def _unload(self, running: _Running, version: PolicyVersion) -> None:
        running.versions.remove(version)
        await running.engine.unload_adapter(version.served_as(is_adapter=True))

    async def _read_into(self, running: _Running, version: PolicyVersion) -> None:
        # The node's cache may be a claim that outlives the pod, so a bucket's files go to a folder of their own.
        downloads = Path(tempfile.mkdtemp(prefix="finetune-policy-"))
        launch = replace(self._launch, node_config=replace(self._launch.node_config, cache=downloads))
        try:
            reader = await asyncio.to_thread(lambda: VersionReader(paths.run_folder(launch), version))
            if not reader.has_exactly(running.model_spec.trainable):
                raise CorruptCheckpoint("its tensors are not those that train in this pod's model")
            if running.is_adapter:
                await running.engine.load_adapter(version.served_as(is_adapter=True), reader)
            else:
                await running.engine.reload_weights(reader)
        finally:
            await asyncio.to_thread(shutil.rmtree, downloads, ignore_errors=True)
