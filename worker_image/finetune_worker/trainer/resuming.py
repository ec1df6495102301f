"""Loads the newest checkpoint, if the run has one, and sets up the loop to go on from its step."""

import logging
from dataclasses import dataclass
from functools import cache, partial

from finetune_api.status import Baseline
from finetune_worker.checkpoint.catalog import CheckpointCatalog
from finetune_worker.checkpoint.checkpointer import Checkpointer
from finetune_worker.checkpoint.model_card import ModelCard
from finetune_worker.checkpoint.outputs import Outputs
from finetune_worker.checkpoint.reader import CheckpointReader
from finetune_worker.checkpoint.snapshots import Snapshots
from finetune_worker.checkpoint.writer import state_shapes
from finetune_worker.common import heartbeat
from finetune_worker.data.prefetcher import Prefetcher
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.run.continuation import START
from finetune_worker.run.identity import Identity
from finetune_worker.run.metrics import MetricsFile, StepRecord
from finetune_worker.run.retention import Retention
from finetune_worker.tracking import Trackers
from finetune_worker.trainer.baseline import baseline_of
from finetune_worker.trainer.building import Components
from finetune_worker.trainer.context import AttemptContext
from finetune_worker.trainer.evaluator import Evaluator
from finetune_worker.trainer.forking import load_copied
from finetune_worker.trainer.loop import Loop, TrainState
from finetune_worker.trainer.recorder import LeaderRecorder, Recorder
from finetune_worker.trainer.update_barrier import UpdateBarrier

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Leader:
    """What only rank 0 has: the parts that publish metrics and export models."""

    recorder: LeaderRecorder
    trackers: Trackers
    outputs: Outputs
    snapshots: Snapshots


def resume(context: AttemptContext, components: Components) -> tuple[Loop, Leader | None]:
    spec, group, store, fence = context.spec, context.group, context.store, context.fence
    identity, setup, strategy, method = components.identity, components.setup, components.strategy, components.method
    total_steps, fork = components.batch_sampler.total_steps, identity.fork
    evaluator = Evaluator.of(method, identity.data_key, total_steps)

    @cache
    def load_start() -> CheckpointReader | None:
        return load_copied(context, strategy, START, fork.keeps_moments) if fork else None

    with components.compilation.guard():
        baseline = baseline_of(context, identity, evaluator, load_start) if evaluator else None
    heartbeat.begin("loading a checkpoint")
    retention = Retention(spec, store)
    catalog = CheckpointCatalog(store, fence, identity, state_shapes(setup.model_spec.trainable), retention)
    outputs = outputs_of(context, identity, setup.model_spec)
    snapshots = Snapshots(outputs, catalog, retention)
    checkpointer = Checkpointer(
        store,
        fence,
        group,
        identity,
        catalog,
        retention,
        strategy.live_state,
        context.reporter.announce,
        on_commit=snapshots.catch_up_in_background,
    )
    checkpoint = checkpointer.restore(expected=context.assignment.has_checkpoint)
    train_state = TrainState.of(checkpoint or load_start(), setup.dtype)
    if checkpoint:
        strategy.restored(train_state.updates)
        log.info("Resuming from step %d.", train_state.step)
    elif fork and not fork.keeps_moments:
        train_state.updates = 0
    history = checkpoint.history() if checkpoint else b""

    leader = None
    if group.leads:
        recorder, trackers = _start_publishing(context, components, checkpointer, history, baseline)
        leader = Leader(recorder, trackers, outputs, snapshots)
        if checkpoint:
            snapshots.catch_up_in_background(checkpointer.newest)
    loop = Loop(
        spec=setup.spec,
        group=group,
        strategy=strategy,
        method=method,
        prefetcher=Prefetcher(components.train, components.batch_sampler, method.deal),
        evaluator=evaluator,
        checkpointer=checkpointer,
        recorder=leader.recorder if leader else Recorder(history, context.assignment.attempt, fence.writer),
        train_state=train_state,
        barrier=UpdateBarrier(train_state.step),
        start_step=identity.start_step,
        stop_requested=components.attempt.stop_requested,
        compilation=components.compilation,
    )
    return loop, leader


def outputs_of(context: AttemptContext, identity: Identity, model_spec: ModelSpec) -> Outputs:
    data = context.run.data
    card = ModelCard.of(identity, model_spec, data.counts)
    return Outputs(context.store, context.fence, model_spec, data.turn_end_ids, card, context.spec.output.dtype)


def _start_publishing(
    context: AttemptContext,
    components: Components,
    checkpointer: Checkpointer,
    history: bytes,
    baseline: Baseline | None,
) -> tuple[LeaderRecorder, Trackers]:
    """Sets metrics.jsonl, the trackers and the job's status back to the steps in the checkpoint's `history`."""
    identity, store, fence = components.identity, context.store, context.fence
    records = [StepRecord.model_validate_json(line) for line in history.splitlines()]
    fence.check()
    metrics_file = MetricsFile(store, history)
    warn = partial(context.reporter.warn, "TrackerFailed")
    trackers = Trackers(context.spec, context.assignment.job_name, identity.run_id, store, fence, records, warn)
    total_steps = components.batch_sampler.total_steps
    recorder = LeaderRecorder(
        context, identity, history, records, total_steps, checkpointer, metrics_file, trackers, baseline
    )
    return recorder, trackers
