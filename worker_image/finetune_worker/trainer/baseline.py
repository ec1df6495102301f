"""Evaluates the model that a job starts from, so that its later figures have something to be compared with."""

import logging
from collections.abc import Callable
from functools import partial

from finetune_api.base import digest_of
from finetune_api.status import Baseline
from finetune_worker.common import heartbeat
from finetune_worker.run.evaluations import read_baseline, write_baseline
from finetune_worker.run.identity import Identity
from finetune_worker.trainer.context import AttemptContext
from finetune_worker.trainer.evaluator import Evaluator, describe

log = logging.getLogger(__name__)


def baseline_of(
    context: AttemptContext, identity: Identity, evaluator: Evaluator, load_start: Callable[[], object]
) -> Baseline | None:
    """Every rank calls this before the run's own checkpoint is loaded. `load_start` loads that of a parent.

    Any attempt can therefore make a baseline that is missing, or that lacks a metric which was added since.
    """
    spec, control, store = context.spec, context.group.control, context.store
    # Until the first step has finished, all of these may be edited.
    run = identity.model_dump(mode="json", include={"spec", "data_key", "code_fingerprint", "fork"})
    made_from = digest_of(run | {"evaluation": spec.evaluation.digest({"metrics", "max_new_tokens"})})
    if baseline := control.run_on_rank_0(partial(read_baseline, store, made_from)):
        return baseline
    load_start()
    heartbeat.begin("evaluating before the first step")
    log.info("Evaluating the model before the first step.")
    if not (figures := evaluator.run(identity.start_step, lambda: None)):
        return None
    log.info("Before the first step: %s.", describe(figures, spec.method))
    baseline = Baseline(
        loss=figures["eval_loss"], accuracy=figures.get("eval_accuracy"), metrics=figures.get("eval_metrics", {})
    )
    if context.group.leads:
        context.fence.check()
        write_baseline(store, baseline, made_from)
    return baseline
