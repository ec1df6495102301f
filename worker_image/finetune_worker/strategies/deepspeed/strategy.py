"""Runs a step through DeepSpeed's engine, and presents its flat partitions as tensor shards."""

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_api import how
from finetune_worker.common import heartbeat
from finetune_worker.common.errors import NotCompilable
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import STATE_KINDS, TensorShard, flat_range, state_name
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.names import tensor_name
from finetune_worker.optim.adamw import init_moments, torch_adamw
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy
from finetune_worker.strategies.deepspeed import compat, on_cpu
from finetune_worker.strategies.deepspeed.compat import ZeroEngine, deepspeed
from finetune_worker.strategies.deepspeed.config import config_for
from finetune_worker.strategies.deepspeed.media_calls import require_the_same_calls
from finetune_worker.strategies.deepspeed.zero_stages import ZeroStage1And2, ZeroStage3
from finetune_worker.strategies.measuring import measure_each
from finetune_worker.strategies.probe import enable_fast_paths

if TYPE_CHECKING:
    from finetune_worker.models.compiled.region import Region


class DeepSpeedStrategy(Strategy):
    splits_sequences = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        init_deepspeed(setup.group.device)
        model = setup.meta_model()
        for weight in model.parameters():
            weight.data = weight.data.to(setup.dtype)
        config = config_for(setup, model)
        self._zero_stage = ZeroStage3() if self.shards_weights(setup.spec.strategy) else ZeroStage1And2()
        self._zero_stage.materialise(model, setup, config)

        trainable = {tensor_name(name): weight for name, weight in model.named_parameters() if weight.requires_grad}
        log_prob_model = LogProbModel(model)
        weights_and_shapes = [(weight, setup.model_spec.trainable[name]) for name, weight in trainable.items()]
        self._adamw = torch_adamw(weights_and_shapes, setup.spec.training)
        with heartbeat.while_data_moves("loading the model"):
            self._engine = ZeroEngine(log_prob_model, self._adamw, config)
        self._zero_optimizer = self._engine.optimizer
        fragments = {
            name: self._zero_stage.fragment(self._zero_optimizer, weight) for name, weight in trainable.items()
        }
        self._fragments = {name: fragment for name, fragment in fragments.items() if fragment}
        for partition in self._zero_stage.partitions(self._zero_optimizer):
            init_moments(self._adamw, partition)
        # The initial values go straight into the master weights. DeepSpeed's own copy comes from the model's weights,
        # which may have only 16 bits.
        for shard in self._shards("weight"):
            setup.model_spec.fill(shard)
        self._zero_stage.copy_master_to_model(self._zero_optimizer)

        enable_fast_paths(log_prob_model, setup, self._engine)
        if self.shards_weights(setup.spec.strategy):
            require_the_same_calls(log_prob_model, setup, self._engine)
        self.adopt(log_prob_model)

    @staticmethod
    def shards_weights(settings: how.Strategy) -> bool:
        return settings.deepspeed.stage == 3

    def gradient_buffers(self) -> list[Tensor]:
        return self._zero_stage.gradient_buffers(self._zero_optimizer)

    def weights_changed(self) -> None:
        self._zero_stage.copy_master_to_model(self._zero_optimizer)

    def regions_to_compile(self) -> "list[Region]":
        if self.shards_weights(self.setup.spec.strategy):
            # It releases a weight by swapping its data, which a view that a compiled graph has saved would keep alive.
            raise NotCompilable("strategy.type deepspeed is compiled only at strategy.deepspeed.stage 1 or 2")
        return super().regions_to_compile()

    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        losses = []
        for batch in self.setup.with_media(batches):
            with self._zero_stage.forward_pass():
                loss = loss_of(self._engine(batch), batch)
            self._engine.backward(loss, scale_wrt_gas=False)
            losses.append(loss.detach())
            heartbeat.beat()
        return self.setup.mesh.counted_once(torch.stack(losses).sum())

    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        return measure_each(self._engine.module, self._engine, batches, measure, self.setup)

    def update(self, learning_rate: float, loss_scale: float) -> float:
        for group in self._adamw.param_groups:
            group["lr"] = learning_rate
        # A smaller scale undoes DeepSpeed's mean over the ranks. Multiplying the loss instead would make fp16 overflow
        # sooner on more ranks.
        averaged_over = self.setup.mesh.gradient_ranks if self._engine.gradient_average else 1
        with compat.unscaling_by(self._zero_optimizer, loss_scale / averaged_over):
            self._engine.step()
        return float(self._engine.get_global_grad_norm()) if self._engine.was_step_applied() else math.inf

    def state(self) -> list[TensorShard]:
        return [
            TensorShard(state_name(kind, shard.name), shard.offsets, shard.view)
            for kind in STATE_KINDS
            for shard in self._shards(kind)
        ]

    def restored(self, updates: int) -> None:
        for state in self._adamw.state.values():
            state["step"].fill_(updates)
        self.weights_changed()

    def _shards(self, kind: str) -> Iterator[TensorShard]:
        for name, fragment in self._fragments.items():
            flat = fragment.partition if kind == "weight" else self._adamw.state[fragment.partition][kind]
            shape = self.setup.model_spec.trainable[name]
            yield from flat_range(name, shape, fragment.start, flat.detach()[fragment.span])


def init_deepspeed(device: torch.device) -> None:
    """Patches DeepSpeed, and makes it use the process group that this rank is already in."""
    compat.silence_warnings()
    compat.disable_compiled_ops()
    if device.type == "cpu":
        on_cpu.apply_patches()
    deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, dist_init_required=False)
