"""Trains with PyTorch's DistributedDataParallel, where every rank holds the whole model and the whole optimizer."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from finetune_worker.common import heartbeat
from finetune_worker.compat.torch_private import foreach_zero_
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import allocate
from finetune_worker.models.names import tensor_name
from finetune_worker.optim.adamw import AdamW
from finetune_worker.strategies.base import LossFunction, Measure, Setup, Strategy
from finetune_worker.strategies.measuring import measure_each
from finetune_worker.strategies.probe import enable_fast_paths


class DdpStrategy(Strategy):
    autocasts_weights = splits_sequences = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        model_spec, device = setup.model_spec, setup.group.device
        model = setup.meta_model()
        allocate(model, device)
        self._weights = weights = {tensor_name(name): weight for name, weight in model.named_parameters()}
        for name, weight in weights.items():
            model_spec.fill(TensorShard.whole(name, weight.detach()))

        log_prob_model = LogProbModel(model, autocast=setup.dtype)
        enable_fast_paths(log_prob_model, setup)
        self.adopt(log_prob_model)
        self._trainable = [weights[name] for name in model_spec.trainable]
        for weight in self._trainable:
            # DDP moves an existing gradient into its bucket. Without this one, the first step would hold two copies.
            weight.grad = weight.new_zeros(()).expand_as(weight)
        self._model = DistributedDataParallel(
            log_prob_model,
            # Every rank has read the same weights.
            init_sync=False,
            broadcast_buffers=False,
            gradient_as_bucket_view=True,
            # This also stops DDP from rebuilding its buckets after the first step, which would change the order of
            # the sums, and so the rounding, of a resumed run.
            find_unused_parameters=True,
        )
        self._model.register_comm_hook(None, _sum_over_ranks)
        shards = [TensorShard.whole(name, weights[name].detach()) for name in model_spec.trainable]
        self._optimizer = AdamW(shards, model_spec.trainable, setup.spec.training, device)

    def whole_weights(self) -> dict[str, Tensor]:
        return super().whole_weights() | self._weights

    def gradient_buffers(self) -> list[Tensor]:
        return [weight.grad for weight in self._trainable if weight.grad is not None]

    def weights_changed(self) -> None:
        """The model computes with the master weights themselves."""

    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        losses = []
        for number, batch in enumerate(self.setup.with_media(batches), start=1):
            with nullcontext() if number == len(batches) else self._model.no_sync():
                loss = loss_of(self._model(batch), batch)
                loss.backward()
            losses.append(loss.detach())
            heartbeat.beat()
        return self.setup.mesh.counted_once(torch.stack(losses).sum())

    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        model = self._model.module
        return measure_each(model, model, batches, measure, self.setup)

    def gradient_squares(self) -> Tensor:
        return self._optimizer.gradient_squares([weight.grad for weight in self._trainable])

    def update(self, learning_rate: float, loss_scale: float) -> float:
        gradients = [weight.grad for weight in self._trainable]
        norm = self._optimizer.update(gradients, learning_rate, loss_scale, self.summed_squares)
        # The gradients are zeroed in place, so that they stay views of DDP's buckets.
        foreach_zero_([gradient for gradient in gradients if gradient is not None])
        return norm

    def state(self) -> list[TensorShard]:
        return self._optimizer.state()

    def restored(self, updates: int) -> None:
        self._optimizer.restored(updates)


def _sum_over_ranks(_state: None, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Sums a bucket. DDP's own average rounds differently in a process's first step, so a resumed run would differ."""
    return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])


STRATEGY = DdpStrategy
