"""Runs the micro-batches through Megatron-FSDP, and applies AdamW to the shards in its buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor

from finetune_api import how
from finetune_worker.common import heartbeat
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.names import tensor_name
from finetune_worker.optim.adamw import AdamW
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy
from finetune_worker.strategies.measuring import measure_each
from finetune_worker.strategies.megatron_fsdp import compat, on_cpu
from finetune_worker.strategies.megatron_fsdp.buffers import FlatBuffers
from finetune_worker.strategies.megatron_fsdp.sharding import wrap
from finetune_worker.strategies.probe import enable_fast_paths


class MegatronFsdpStrategy(Strategy):
    splits_sequences = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        if setup.group.device.type == "cpu":
            on_cpu.apply_patches()
        model_spec = setup.model_spec
        model = setup.meta_model()
        weights = {tensor_name(name): weight for name, weight in model.named_parameters()}
        log_prob_model = LogProbModel(model)
        with heartbeat.while_data_moves("loading the model"):
            self._engine = wrap(log_prob_model, setup)
        buffers = FlatBuffers(self._engine)
        self._outside_units = [weight for weight in weights.values() if not buffers.is_in_fsdp_unit(weight)]
        self._trained_buckets = sorted({buffers.bucket_of(weights[name]) for name in model_spec.trainable})

        shards = [shard for name, weight in weights.items() for shard in buffers.weight_shards(name, weight)]
        for shard in shards:
            model_spec.fill(shard)
        self._copy_master_to_model()
        enable_fast_paths(log_prob_model, setup, self._forward)
        self.adopt(log_prob_model)

        masters = [shard for shard in shards if shard.name in model_spec.trainable]
        self._gradients = [
            shard.view for name in model_spec.trainable for shard in buffers.gradient_shards(name, weights[name])
        ]
        self._gradient_buffers = buffers.gradient_buffers()
        shard_group = None if setup.spec.strategy.fsdp.sharding == "none" else self._engine.dist_index.fsdp_group
        self._optimizer = AdamW(masters, model_spec.trainable, setup.spec.training, setup.group.device, shard_group)

    @staticmethod
    def shards_weights(settings: how.Strategy) -> bool:
        return settings.fsdp.sharding in ("full", "hybrid")

    def gradient_buffers(self) -> list[Tensor]:
        return self._gradient_buffers

    def weights_changed(self) -> None:
        self._copy_master_to_model()

    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        losses = []
        for number, batch in enumerate(batches, start=1):
            # Replicas must all-reduce exactly once a step, because they sum their gradients in place.
            compat.set_last_micro_batch(self._engine, number == len(batches))
            loss = loss_of(self._forward(batch), batch)
            loss.backward()
            losses.append(loss.detach())
            heartbeat.beat()
        self._engine.synchronize_gradient_reduce()
        return self.setup.mesh.counted_once(torch.stack(losses).sum())

    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        return measure_each(self._engine.module, self._forward, batches, measure, self.setup)

    def gradient_squares(self) -> Tensor:
        return self._optimizer.gradient_squares(self._gradients)

    def update(self, learning_rate: float, loss_scale: float) -> float:
        norm = self._optimizer.update(self._gradients, learning_rate, loss_scale, self.summed_squares)
        self._engine.zero_grad_buffer()
        self._copy_master_to_model()
        return norm

    def state(self) -> list[TensorShard]:
        return self._optimizer.state()

    def restored(self, updates: int) -> None:
        self._optimizer.restored(updates)
        self._copy_master_to_model()

    def _forward(self, batch: MicroBatch, with_greedy: bool = False) -> Tensor:
        # Megatron-FSDP gathers a weight outside the FSDP units when its module is called, but LoRA reads some directly.
        self._engine.all_gather_and_wait_parameters_ready(self._outside_units, prefetch=False)
        return self._engine(batch, with_greedy)

    def _copy_master_to_model(self) -> None:
        """Makes the next forward pass gather the master weights' current values. Frozen weights stay as they are."""
        for bucket in self._trained_buckets:
            self._engine.all_gather_pipeline.release_bucket(bucket, bwd=False)
        self._engine.install_optimized_model_weights()
