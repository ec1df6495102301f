"""AdamW with clipping by the global norm, over whatever part of the weights a rank holds."""

import math
from collections.abc import Iterable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_api.what import Training
from finetune_worker.compat.torch_private import foreach_mul_, foreach_norm
from finetune_worker.distributed.tensor_shards import STATE_KINDS, Shape, TensorShard, state_name

# The CPU kernel adds squares one after another in fp32, and drifts on longer runs of them.
_CPU_NORM_CHUNK = 2**16


def torch_adamw(weights: Sequence[tuple[Tensor, Shape]], training: Training) -> torch.optim.AdamW:
    """Builds torch's fused AdamW, with weight decay on matrices only.

    Each weight comes with the shape of its whole tensor, since an engine's shard of a matrix may be flat.
    """
    groups = [
        {
            "params": [weight for weight, shape in weights if (len(shape) >= 2) == decayed],
            "weight_decay": training.weight_decay if decayed else 0.0,
        }
        for decayed in (True, False)
    ]
    adam = training.adam
    return torch.optim.AdamW(groups, betas=(adam.beta1, adam.beta2), eps=adam.epsilon, fused=True)


def init_moments(optimizer: torch.optim.Optimizer, weight: Tensor) -> None:
    """Creates a weight's moments. torch would wait for the first step, which is too late to load a checkpoint."""
    optimizer.state[weight] = {
        "step": torch.zeros((), device=weight.device),
        "exp_avg": torch.zeros_like(weight),
        "exp_avg_sq": torch.zeros_like(weight),
    }


def squared_norm(tensors: Iterable[Tensor], device: torch.device) -> Tensor:
    parts = [
        part
        for tensor in tensors
        for part in (tensor.reshape(-1).split(_CPU_NORM_CHUNK) if tensor.is_cpu else [tensor])
    ]
    if not parts:
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(foreach_norm(parts)).double().square().sum().to(device)


def sum_over_ranks(value: Tensor) -> float:
    dist.all_reduce(value)
    return value.item()


def unscale_and_clip_factor(norm: float, max_norm: float, loss_scale: float) -> float:
    """Returns the factor that removes the loss scale from a gradient and clips it. `norm` is its unscaled norm."""
    return (min(1.0, max_norm / (norm + 1e-6)) if max_norm else 1.0) / loss_scale


class AdamW:
    """The optimizer of the engines that have none of their own. It updates this rank's shards in place."""

    def __init__(
        self,
        weights: Sequence[TensorShard],
        shapes: Mapping[str, Shape],
        training: Training,
        device: torch.device,
        shard_group: dist.ProcessGroup | None = None,
    ) -> None:
        """The ranks of `shard_group` hold one whole model between them. Without that group, this rank holds it all."""
        self._weights = list(weights)
        self._max_norm, self._device, self._shard_group = training.max_grad_norm, device, shard_group
        self._optimizer = torch_adamw([(shard.view, shapes[shard.name]) for shard in weights], training)
        for shard in weights:
            init_moments(self._optimizer, shard.view)

    def gradient_squares(self, gradients: Sequence[Tensor | None]) -> Tensor:
        """Implements `Strategy.gradient_squares`."""
        replicas = dist.get_world_size() // (1 if self._shard_group is None else self._shard_group.size())
        return squared_norm((gradient for gradient in gradients if gradient is not None), self._device) / replicas

    def update(
        self,
        gradients: Sequence[Tensor | None],
        learning_rate: float,
        loss_scale: float,
        summed_squares: float | None = None,
    ) -> float:
        """Unscales and clips the gradients, takes an optimizer step, and returns their global norm before clipping.

        There is one gradient for each weight, and None stands for zero. If the norm is not finite, nothing is updated.
        `summed_squares` is the sum of all ranks' `gradient_squares`, if that is known already.
        """
        if summed_squares is None:
            summed_squares = sum_over_ranks(self.gradient_squares(gradients))
        if not math.isfinite(norm := math.sqrt(summed_squares) / loss_scale):
            return norm
        dense = [
            torch.zeros_like(shard.view) if gradient is None else gradient
            for shard, gradient in zip(self._weights, gradients, strict=True)
        ]
        if dense and (factor := unscale_and_clip_factor(norm, self._max_norm, loss_scale)) != 1:
            foreach_mul_(dense, factor)
        for shard, gradient in zip(self._weights, dense, strict=True):
            shard.view.grad = gradient if gradient.numel() else None
        for group in self._optimizer.param_groups:
            group["lr"] = learning_rate
        self._optimizer.step()
        self._optimizer.zero_grad()
        return norm

    def state(self) -> list[TensorShard]:
        """Returns live views of this rank's weights and moments, under the names that they have in a checkpoint."""
        shards = []
        for shard in self._weights:
            views = {"weight": shard.view, **self._optimizer.state[shard.view]}
            shards += [TensorShard(state_name(kind, shard.name), shard.offsets, views[kind]) for kind in STATE_KINDS]
        return shards

    def restored(self, updates: int) -> None:
        """Sets the count of optimizer steps, for bias correction, after a checkpoint was loaded into `state()`."""
        for state in self._optimizer.state.values():
            state["step"].fill_(updates)
