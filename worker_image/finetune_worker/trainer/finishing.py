"""Rank 0's work after the last step: the remaining snapshots, the exported model, and result.json."""

import logging

from finetune_worker.checkpoint.checkpointer import Checkpointer
from finetune_worker.common import heartbeat
from finetune_worker.run.result import Result
from finetune_worker.trainer.building import Components, load_model_spec
from finetune_worker.trainer.context import AttemptContext
from finetune_worker.trainer.opening import wants_merged
from finetune_worker.trainer.resuming import Leader, outputs_of

log = logging.getLogger(__name__)


def finish(context: AttemptContext, components: Components, leader: Leader, checkpointer: Checkpointer) -> None:
    newest, recorder, resolved_spec = checkpointer.newest, leader.recorder, components.setup.spec
    context.reporter.announce(stage="Exporting")
    heartbeat.begin("writing the last snapshots")
    leader.snapshots.catch_up(newest)
    # The last evaluation and those snapshots may have made older checkpoints needless.
    checkpointer.catalog.prune(newest, recorder.history())
    components.method.finish()
    result = Result(
        run_id=components.identity.run_id,
        strategy=resolved_spec.strategy.type,
        device=context.group.device_info.name,
        data=context.run.data.counts,
        progress=recorder.progress,
        tokens=recorder.tokens,
        evaluation=recorder.evaluation,
        checkpoint=newest.folder,
        merged=wants_merged(context.spec),
        dtype=context.spec.output.dtype,
    )
    leader.outputs.write(result, recorder.history())
    context.reporter.announce_result(result, context.store)


def add_merged_model(context: AttemptContext, result: Result) -> None:
    """Adds merged/ to a run that finished before `output.merge` was set. The other ranks have nothing to do."""
    if not context.group.leads:
        return
    log.info("%s holds this run, finished. Merging its adapter.", context.store.uri())
    context.reporter.announce(stage="Exporting")
    with heartbeat.while_data_moves("loading the model"):
        outputs = outputs_of(context, context.run.identity, load_model_spec(context))
    context.reporter.announce_result(outputs.add_merged(result), context.store)
