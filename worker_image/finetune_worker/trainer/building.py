"""Builds what an attempt trains with: the model under its engine, the data sets and the method."""

import logging
from dataclasses import dataclass, replace

from finetune_worker import methods, strategies
from finetune_worker.common import heartbeat
from finetune_worker.compat import cpu_allocator, cpu_matmul
from finetune_worker.data.batch_sampler import BatchSampler
from finetune_worker.data.dataset import Dataset, held_out, verified_summary
from finetune_worker.methods.base import Method, Needs, Run
from finetune_worker.models import scoring_models
from finetune_worker.models.files import locate
from finetune_worker.models.loaders import require_embeddings_for
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.planner.estimate import Topology
from finetune_worker.planner.hardware import Hardware
from finetune_worker.planner.media_limits import require_supported
from finetune_worker.planner.plan import Plan, plan
from finetune_worker.planner.sizes import JobSizes
from finetune_worker.rollout.user_code import UserCode
from finetune_worker.run.attempt import Attempt
from finetune_worker.run.continuation import reference_of
from finetune_worker.run.identity import Identity
from finetune_worker.storage.bucket_store import BucketStore
from finetune_worker.strategies.base import Setup, Strategy
from finetune_worker.trainer.compilation import Compilation, compile_if_asked
from finetune_worker.trainer.context import AttemptContext
from finetune_worker.trainer.forking import load_copied

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Components:
    """The parts of a training run, before any checkpoint of its own is loaded."""

    # The run's identity, with the precision that a new run has chosen.
    identity: Identity
    setup: Setup
    strategy: Strategy
    method: Method
    train: Dataset
    held_out: Dataset | None
    batch_sampler: BatchSampler
    attempt: Attempt
    compilation: Compilation


def build(context: AttemptContext) -> Components:
    spec, run, store = context.spec, context.run, context.store
    if run.identity.takes_media:
        require_supported(spec, has_media=bool(run.data.media))
    _report_device_and_data(context)
    method_class, fork = methods.load(spec.method), run.identity.fork
    user_code = _prepare_node(context)
    needs = method_class.needs(spec)
    with heartbeat.while_data_moves("loading the model"):
        model_spec, scorers, sizes = _describe_models(context, needs)
        strategy = _build_strategy(context, model_spec, sizes)
    compilation = compile_if_asked(context, strategy)
    heartbeat.begin(f"preparing for {spec.method}")
    key = run.identity.data_key
    train, held = Dataset(store, key), held_out(store, key, run.data)
    batch_sampler = BatchSampler(len(train), spec.training, spec.data.shuffle, fork.rows_start_after if fork else 0)
    if fork and (reference := reference_of(fork)):
        load_copied(context, strategy, reference, with_moments=False)
        key = f"{key} {fork.run_id} {fork.step}"
    attempt = Attempt(context.launch, run.identity, context.reporter.announce, context.reporter.log_and_warn)
    turn_end_ids, fence = run.data.turn_end_ids, context.fence
    with compilation.guard():
        method = method_class(
            Run(strategy, train, held, batch_sampler, key, turn_end_ids, store, fence, user_code, attempt, scorers)
        )
    if context.launch.local_rank == 0:
        # All initial weights have been read by now, some time after rank 0 took the model's fingerprint.
        model_spec.files.require_unchanged()
    identity = _with_chosen_precision(context, strategy.setup)
    return Components(identity, strategy.setup, strategy, method, train, held, batch_sampler, attempt, compilation)


def load_model_spec(context: AttemptContext, has_dropout: bool = True) -> ModelSpec:
    spec, identity, inputs = context.spec, context.run.identity, context.inputs
    files = locate(identity.model_for(spec), inputs, identity.pins_for(spec), processor_args=spec.data.processor_args)
    return ModelSpec(spec, files, has_dropout=has_dropout, media=identity.takes_media)


def _prepare_node(context: AttemptContext) -> UserCode:
    launch, run, store = context.launch, context.run, context.store
    user_code = UserCode.set_up(launch, store, run.identity.code_fingerprint, run.is_recorded)
    if isinstance(store, BucketStore) and launch.local_rank == 0 and not context.group.leads:
        # Rank 0 has verified only its own node's copy of the data. A damaged one is dropped, and fetched again.
        verified_summary(store, run.identity.data_key)
    # A slow installation on one node must not look like a hang on the others.
    with heartbeat.during(None):
        context.group.control.barrier()
    return user_code


def _report_device_and_data(context: AttemptContext) -> None:
    group, run, reporter = context.group, context.run, context.reporter
    reporter.announce(device=group.device_info.name)
    if group.leads and group.device_info.warning:
        reporter.warn("TrainingOnCpu", group.device_info.warning)
    if group.leads and not run.is_recorded:
        reporter.warn_of_data(run.data.warnings)


def _describe_models(context: AttemptContext, needs: Needs) -> tuple[ModelSpec, dict[str, ModelSpec], JobSizes]:
    """Returns the model that trains, those that score its tokens, and the sizes of the job. None has weights yet."""
    spec, group, run, reporter = context.spec, context.group, context.run, context.reporter
    if group.device.type == "cpu":
        # The engine is not chosen yet, and making the meta model would leave gaps in the heap that are never freed.
        cpu_allocator.tune(lean=True)
    model_spec = load_model_spec(context, needs.has_dropout)
    ignores_dropout = not needs.has_dropout and model_spec.lora and model_spec.lora.lora_dropout
    if group.leads and ignores_dropout and not run.is_recorded:
        reporter.warn("DropoutIgnored", f"The adapter has dropout, but {spec.method} trains without any.")
    require_embeddings_for(run.data.largest_id, model_spec.config, model_spec.files)

    sizes = JobSizes.of(model_spec.outline, spec, run.data, needs, model_spec.takes_media)
    located = scoring_models.locate_all(spec, context.inputs, run.identity)
    scoring_models.require_able_to_score(located, model_spec.files, sizes.longest_scored)
    scorers = scoring_models.model_specs(spec, located)
    count = scoring_models.count_parameters(each.outline for each in scorers.values())
    return model_spec, scorers, replace(sizes, scoring_parameters=count)


def _build_strategy(context: AttemptContext, model_spec: ModelSpec, sizes: JobSizes) -> Strategy:
    group, run, reporter, needs = context.group, context.run, context.reporter, sizes.needs
    chosen = _plan(context, sizes)
    settings = chosen.settings
    reporter.announce(strategy=settings.type, data=run.data.counts, can_step_down=chosen.can_step_down)
    log.info("Loading the model on %d %s ranks, for %s", group.size, group.device.type, chosen.reason)
    if group.leads and not chosen.fits:
        reporter.warn("MemoryShort", f"The job may run out of memory under {chosen.reason}")
    if group.leads and chosen.warning:
        reporter.log_and_warn("MemoryShort", chosen.warning)

    strategy_class = strategies.load(settings.type)
    if group.device.type == "cpu":
        frees_layers = strategy_class.shards_weights(settings) and not chosen.keeps_whole_weights
        cpu_allocator.tune(lean=frees_layers or context.assignment.step_downs > 0)
        cpu_matmul.tune()
    setup = Setup(
        context.spec.model_copy(update={"strategy": settings}),
        group,
        model_spec,
        sizes.longest_scored,
        needs.weighs_targets_equally,
        chosen.keeps_whole_gradients,
        needs.temperature,
        chosen.offloads_for_sampler,
        keeps_whole_weights=chosen.keeps_whole_weights,
    )
    if model_spec.takes_media:
        # This loads the libraries that decode pictures and sound.
        from finetune_worker.trainer.media import media_feed

        setup = replace(setup, media=media_feed(context, model_spec, setup.dtype))
    return strategy_class(setup)


def _plan(context: AttemptContext, sizes: JobSizes) -> Plan:
    """Resolves `auto` for the rank with the least memory, so that every rank arrives at the same plan."""
    spec, group, run, assignment = context.spec, context.group, context.run, context.assignment
    everyone = group.control.all_gather(Hardware.of(group.device, context.launch.ranks_on_host))
    hardware = replace(min(everyone, key=lambda own: own.memory or 0), has_bf16=all(own.has_bf16 for own in everyone))
    given = spec.strategy
    if run.is_recorded and _chooses_cpu_precision(context):
        given = given.model_copy(update={"precision": run.identity.cpu_precision or "fp32"})
    return plan(given, sizes, Topology(assignment.nodes, spec.workers.processes), hardware, assignment.step_downs)


def _chooses_cpu_precision(context: AttemptContext) -> bool:
    return context.group.device.type == "cpu" and context.spec.strategy.precision == "auto"


def _with_chosen_precision(context: AttemptContext, setup: Setup) -> Identity:
    """A new run on a CPU records what `precision: auto` came to, so that another size does not choose again."""
    run, precision = context.run, setup.spec.strategy.precision
    if not run.is_recorded and _chooses_cpu_precision(context) and precision != "fp32":
        return run.identity.model_copy(update={"cpu_precision": precision})
    return run.identity
