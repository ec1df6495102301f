"""One rank's part in an attempt: open the run, build the model, resume, train, export."""

import logging
import signal
import threading
from collections.abc import Callable
from dataclasses import dataclass

from finetune_api.status import Output, SavedCheckpoint
from finetune_worker import auto, heartbeat, host_memory, methods, strategies
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.order import Order
from finetune_worker.errors import InvalidModel
from finetune_worker.group import Group
from finetune_worker.launch import Launch
from finetune_worker.loop import Loop, Position
from finetune_worker.model.blueprint import Blueprint
from finetune_worker.model.export import export
from finetune_worker.model.files import locate
from finetune_worker.recorder import LeadRecorder, Recorder
from finetune_worker.run_folder import metrics
from finetune_worker.run_folder.checkpoint_reader import CheckpointReader
from finetune_worker.run_folder.checkpoints import Checkpoints
from finetune_worker.run_folder.manifest import CheckpointName
from finetune_worker.run_folder.opening import MODEL_FOLDER, RESULT_FILE, OpenRun, Result, open_run
from finetune_worker.run_folder.store import Store
from finetune_worker.seam import Setup

log = logging.getLogger(__name__)


@dataclass
class Attempt:
    launch: Launch
    group: Group
    store: Store
    # Sets fields of the RunReport.
    announce: Callable[..., None]

    def run(self) -> bool:
        """True if the job has finished, False if it was asked to stop first."""
        heartbeat.begin("opening the run folder")
        opened = self.group.control.from_leader(lambda: open_run(self.launch, self.store))
        if isinstance(opened, Result):
            log.info("%s holds this run, finished.", self.store.uri())
            self._announce_result(opened)
            return True

        with heartbeat.while_data_moves("loading the model"):
            loop = self._build(opened)
        position = self._resume(loop, opened)
        # Until here SIGTERM has killed the rank at once, as there was nothing to save.
        signal.signal(signal.SIGTERM, lambda *_: loop.stop_requested.set())
        if not loop.run(position):
            return False
        if isinstance(loop.recorder, LeadRecorder):
            result = Result(
                run_id=opened.identity.run_id,
                strategy=auto.engine(self.launch.spec.strategy),
                data=opened.data.counts,
                progress=loop.recorder.progress,
                checkpoint=loop.checkpoints.newest.folder,
            )
            self._finish(opened, loop.strategy.setup.blueprint, loop.checkpoints.newest, result)
        return True

    def _build(self, run: OpenRun) -> Loop:
        spec, group = self.launch.spec, self.group
        engine, dtype = auto.engine(spec.strategy), auto.dtype(spec.strategy, group.device)
        self.announce(strategy=engine, data=run.data.counts)
        log.info("Loading the model for %s on %d %s ranks, in %s.", engine, group.size, group.device.type, dtype)
        strategy = strategies.load(engine)
        if strategy.shards_weights(spec.strategy):
            host_memory.return_freed_blocks(group.device)
        blueprint = Blueprint(spec, locate(spec.model, self.launch.site.inputs, run.identity.model_commit))
        if run.data.largest_id >= (vocabulary := blueprint.config.get_text_config().vocab_size):
            raise InvalidModel(
                f"The tokenizer of {blueprint.files.source} gives the token {run.data.largest_id}, but the model has "
                f"only {vocabulary} embeddings. Use the tokenizer that belongs to the model."
            )
        dataset = Dataset(self.store, run.identity.data_key)
        return Loop(
            strategy(Setup(spec, group, blueprint, dtype, run.data.longest_sequence)),
            methods.create(spec),
            dataset,
            Order(len(dataset), spec.training, spec.data.shuffle),
            auto.micro_batch_tokens(spec.strategy, group.device),
            Checkpoints(
                self.store,
                run.fence,
                group,
                run.identity.run_id,
                blueprint.trainable,
                spec.checkpoint.keep,
                self.announce,
            ),
            Recorder(),
            threading.Event(),
        )

    def _resume(self, loop: Loop, run: OpenRun) -> Position:
        heartbeat.begin("loading a checkpoint")
        assignment = self.launch.assignment
        checkpoint = loop.checkpoints.restore(loop.strategy.state(), expected=assignment.has_checkpoint)
        position = Position.of(checkpoint, loop.strategy.setup.dtype)
        if checkpoint:
            loop.strategy.restored(position.updates)
            log.info("Resuming from step %d.", position.step)
        if self.group.leads:
            history = checkpoint.read_head(metrics.FILE) if checkpoint else b""
            total_steps = loop.order.total_steps
            loop.recorder = LeadRecorder(self.store, run, history, assignment.attempt, total_steps, self.announce)
        return position

    def _finish(self, run: OpenRun, blueprint: Blueprint, checkpoint: CheckpointName, result: Result) -> None:
        self.announce(stage="Exporting")
        heartbeat.begin("exporting the model")
        run.fence.check()
        self.store.remove(MODEL_FOLDER)
        export(blueprint, CheckpointReader(self.store, checkpoint), run.data.turn_end_ids, self.store, MODEL_FOLDER)
        run.fence.check()
        self.store.write(RESULT_FILE, result.model_dump_json(indent=2, exclude_none=True).encode())
        self._announce_result(result)

    def _announce_result(self, result: Result) -> None:
        self.announce(
            run_id=result.run_id,
            strategy=result.strategy,
            data=result.data,
            progress=result.progress,
            checkpoint=SavedCheckpoint(step=result.progress.step, uri=self.store.uri(result.checkpoint)),
            output=Output(model=self.store.uri(MODEL_FOLDER)),
        )
