"""Trains with PyTorch's FSDP2. Each rank reads only its own shard of the weights."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from finetune_api import how
from finetune_worker.common import heartbeat
from finetune_worker.compat import fsdp_integers
from finetune_worker.compat.dtensor_private import local_shard_offsets
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models.gathered_layers import gathered_layers
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import decoder_layers, shared_parameters
from finetune_worker.models.names import tensor_name
from finetune_worker.optim.adamw import AdamW
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy
from finetune_worker.strategies.measuring import measure_each
from finetune_worker.strategies.probe import enable_fast_paths


class FsdpStrategy(Strategy):
    splits_sequences = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model_spec = setup.model_spec
        mesh = _mesh(setup)
        self._model = setup.meta_model()
        self._log_prob_model = LogProbModel(self._model)
        self._root: Any = _MediaRoot(self._log_prob_model) if setup.media else self._model
        self._forward = self._root if setup.media else self._log_prob_model
        layers = gathered_layers(self._model, model_spec.takes_media)
        # Each FSDP unit would make its own shards of a shared weight, so layers that have one stay in the root unit.
        shared = shared_parameters(layers)
        self._units: list[Any] = [*(layer for layer in layers if shared.isdisjoint(layer.parameters())), self._root]
        self._shard(mesh)
        for name, weight in self._model.named_parameters():
            model_spec.fill(_local_shard(name, weight))

        with _prefetching_what_runs(self._root, [each for each in decoder_layers(self._model) if each in self._units]):
            enable_fast_paths(self._log_prob_model, setup, self._forward)
        self.adopt(self._log_prob_model)
        self._reshard()

        # The optimizer is built after the probe, because the first forward pass may move a shard to other storage.
        self._trainable = {name: weight for name, weight in self._model.named_parameters() if weight.requires_grad}
        shards = [_local_shard(name, weight) for name, weight in self._trainable.items()]
        training, device = setup.spec.training, setup.group.device
        self._optimizer = AdamW(shards, model_spec.trainable, training, device, mesh.get_group("shard"))

    def _shard(self, mesh: DeviceMesh) -> None:
        settings, device = self.setup.spec.strategy, self.setup.group.device
        offloads = settings.offload == "all"
        fsdp_integers.allow()
        for unit in self._units:
            fully_shard(
                unit,
                mesh=mesh,
                # The root's weights are needed again as soon as its forward pass ends.
                reshard_after_forward=self._frees_layers and unit is not self._root,
                mp_policy=MixedPrecisionPolicy(self.setup.dtype, torch.float32, cast_forward_inputs=False),
                offload_policy=CPUOffloadPolicy(pin_memory=device.type == "cuda") if offloads else OffloadPolicy(),
            )
        buffers = dict(self._model.named_buffers(remove_duplicate=False))
        self._model.to_empty(device="cpu" if offloads else device)
        for name, buffer in buffers.items():
            owner, _, attribute = name.rpartition(".")
            setattr(self._model.get_submodule(owner), attribute, buffer.to(device))

    @property
    def _frees_layers(self) -> bool:
        """Whether a layer is whole only while it runs. Otherwise all are whole by the end of a forward pass."""
        return self.setup.spec.strategy.fsdp.sharding in ("full", "hybrid") and not self.setup.keeps_whole_weights

    def _reshard(self) -> None:
        """Frees the weights that a forward pass gathered when no backward pass follows it.

        They would otherwise stay gathered, and keep their old values after a checkpoint is loaded.
        """
        for unit in self._units:
            unit.reshard()

    @staticmethod
    def shards_weights(settings: how.Strategy) -> bool:
        return settings.fsdp.sharding != "none"

    def weights_changed(self) -> None:
        """Each forward pass gathers the weights from the masters, and none stays gathered between steps."""

    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        losses = []
        for number, batch in enumerate(self.setup.with_media(batches), start=1):
            is_last = number == len(batches)
            self._root.set_requires_gradient_sync(is_last or not self.setup.keeps_whole_gradients)
            # The all-reduce between replicas is needed only once a step.
            self._root.set_requires_all_reduce(is_last)
            # Weights that the next forward pass would gather again can as well stay, at the same peak of memory.
            self._root.set_reshard_after_backward(is_last or self._frees_layers)
            loss = loss_of(self._forward(batch), batch)
            loss.backward()
            losses.append(loss.detach())
            heartbeat.beat()
        return self.setup.mesh.counted_once(torch.stack(losses).sum())

    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        sums = measure_each(self._log_prob_model, self._forward, batches, measure, self.setup)
        self._reshard()
        return sums

    def _gradients(self) -> list[Tensor | None]:
        return [None if weight.grad is None else weight.grad.to_local() for weight in self._trainable.values()]

    def gradient_squares(self) -> Tensor:
        return self._optimizer.gradient_squares(self._gradients())

    def update(self, learning_rate: float, loss_scale: float) -> float:
        gradients = self._gradients()
        self._model.zero_grad()
        # The smaller scale undoes FSDP's mean over the ranks. Multiplying the loss instead would make fp16 overflow
        # sooner on more ranks.
        scale = loss_scale / self.setup.mesh.gradient_ranks
        return self._optimizer.update(gradients, learning_rate, scale, self.summed_squares)

    def state(self) -> list[TensorShard]:
        return self._optimizer.state()

    def restored(self, updates: int) -> None:
        self._optimizer.restored(updates)


class _MediaRoot(torch.nn.Module):
    """FSDP's root unit in a job with media. The projector runs before the model is called, and needs its weights."""

    def __init__(self, log_prob_model: LogProbModel) -> None:
        super().__init__()
        self.log_prob_model = log_prob_model

    def forward(self, batch: MicroBatch, with_greedy: bool = False) -> Tensor:
        # The output is cloned, because FSDP warns of one that is a view.
        return self.log_prob_model(batch, with_greedy).clone()


@contextmanager
def _prefetching_what_runs(root: Any, layers: list[Any]) -> Iterator[None]:
    """Notes which layers run in the block. From then on, each starts to gather the next one's weights before it runs.

    FSDP does that by itself only in the backward pass. A layer that the model skips, as Mllama does without pictures,
    would hold on to what was gathered for it, and later run with those old weights.
    """
    ran = {root: None}
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda called, _: ran.setdefault(called)))
        yield
    for unit, following in pairwise(ran):
        unit.set_modules_to_forward_prefetch([following])


def _mesh(setup: Setup) -> DeviceMesh:
    group, replicas = setup.group, setup.mesh.replicas(setup.spec.strategy.fsdp.sharding)
    if replicas == 1:
        return init_device_mesh(group.device.type, (group.size,), mesh_dim_names=("shard",))
    shape = (replicas, group.size // replicas)
    return init_device_mesh(group.device.type, shape, mesh_dim_names=("replicate", "shard"))


def _local_shard(name: str, weight: Any) -> TensorShard:
    return TensorShard(tensor_name(name), local_shard_offsets(weight), weight.detach().to_local().detach())


STRATEGY = FsdpStrategy
