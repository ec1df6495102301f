"""Builds this rank's pipeline stage, and drives it through Megatron's pipeline schedule."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from torch import Tensor

from finetune_api import how
from finetune_worker.common import heartbeat
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.strategies import measuring
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy
from finetune_worker.strategies.megatron import adapters, compat, families, limits, runtime, weight_mapping
from finetune_worker.strategies.megatron.optimizer import DistributedAdamW
from finetune_worker.strategies.megatron.pipeline_stage import PipelineStage
from finetune_worker.strategies.megatron.placement import ParallelMode

if TYPE_CHECKING:
    from finetune_worker.models.compiled.region import Region


class MegatronStrategy(Strategy):
    packs = splits_sequences = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model_spec = setup.model_spec
        architecture = families.architecture_of(model_spec.config)
        limits.check(setup, architecture)
        runtime.start(setup.group, setup.spec.strategy.parallelism)

        meta_model = model_spec.meta_model(setup.dtype, checkpoint_activations=False)
        pipeline_stage = PipelineStage(setup, architecture, meta_model)
        placements = weight_mapping.place(pipeline_stage, model_spec.pretrained.sources)
        for weight, placement in placements.items():
            weight.requires_grad_(placement.blocks[0].name in model_spec.trainable)
        placements |= adapters.attach(pipeline_stage, placements, meta_model)
        for weight in pipeline_stage.parameters():
            if weight.requires_grad:
                _prepare_for_buffers(weight, placements[weight].mode)
            else:
                for shard in placements[weight].shards(weight.zero_().view(-1)):
                    model_spec.fill(shard)

        ddp_config = DistributedDataParallelConfig(
            use_distributed_optimizer=True, grad_reduce_in_fp32=True, overlap_grad_reduce=True
        )
        self._model = DistributedDataParallel(pipeline_stage.config, ddp_config, pipeline_stage)
        self._optimizer = DistributedAdamW(self._model, placements, setup)

    @staticmethod
    def shards_weights(settings: how.Strategy) -> bool:
        return settings.parallelism.splits_model

    def gradient_buffers(self) -> list[Tensor]:
        return [buffer.grad_data for buffer in (*self._model.buffers, *self._model.expert_parallel_buffers)]

    def weights_changed(self) -> None:
        self._optimizer.copy_master_to_model()

    def regions_to_compile(self) -> "list[Region]":
        from finetune_worker.strategies.megatron.fusions import fusions_of

        return fusions_of(self._model.module)

    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        runtime.seed_step(self.setup.group.rank)
        losses = self._run_schedule(batches, loss_of, with_greedy=False)
        finalize_model_grads([self._model])
        return losses

    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        with measuring.evaluating(self._model, self.setup.group.device):
            # Megatron forks its random generators even when it draws nothing, and no step may have seeded them yet.
            runtime.seed_step(self.setup.group.rank)
            return self._run_schedule(batches, partial(measuring.apply_measure, measure), with_greedy=True)

    def _run_schedule(self, batches: Sequence[MicroBatch], value_of: LossFunction, with_greedy: bool) -> Tensor:
        """Runs the pipeline schedule, and returns the sum of `value_of` over the micro-batches.

        With `with_greedy` it runs forward passes only. Otherwise each value is a loss and gets a backward pass.
        """

        def forward_step(remaining: Iterator[MicroBatch], model: Any) -> tuple[Tensor, Callable[[Tensor], Any]]:
            heartbeat.beat()
            batch = next(remaining)

            def value_and_report(scores: Tensor) -> tuple[Tensor, int, Tensor]:
                value = value_of(scores, batch)
                # The 0 is a token count for Megatron to divide by. Our loss functions have already divided.
                return value, 0, value.detach()

            return model(batch, with_greedy), value_and_report

        # Only the last micro-batch's backward pass reduces gradients. A pipeline that runs no backward pass would enter
        # this context and never leave it.
        self._model.config.no_sync_func = None if with_greedy else self._model.no_sync
        values = get_forward_backward_func()(
            forward_step_func=forward_step,
            data_iterator=iter(batches),
            model=self._model,
            num_microbatches=len(batches),
            # Megatron ignores these two sizes, because the pipeline stages send each other each micro-batch's shape.
            seq_length=1,
            micro_batch_size=1,
            forward_only=with_greedy,
        )
        # Only the last pipeline stage has values.
        return self.setup.mesh.counted_once(measuring.sum_over_micro_batches(values, self.setup.group.device))

    def gradient_squares(self) -> Tensor:
        return self._optimizer.gradient_squares()

    def update(self, learning_rate: float, loss_scale: float) -> float:
        return self._optimizer.update(learning_rate, loss_scale, self.summed_squares)

    def state(self) -> list[TensorShard]:
        return self._optimizer.state()

    def restored(self, updates: int) -> None:
        self._optimizer.restored(updates)


def _prepare_for_buffers(weight: Tensor, mode: ParallelMode) -> None:
    compat.set_gradient_reduction(
        weight, replicated=mode is ParallelMode.REPLICATED, expert=mode is ParallelMode.EXPERT_PARALLEL
    )
    # The weight's storage is freed before Megatron allocates the buffer that replaces it.
    weight.data = weight.new_zeros(()).expand(weight.shape)
