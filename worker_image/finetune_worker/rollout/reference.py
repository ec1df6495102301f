"""Computes the reference model's log-probabilities through the engine, so that no rank needs a whole model for them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from finetune_worker.checkpoint.host_buffer import HostBuffer
from finetune_worker.common import heartbeat
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.distributed.tensor_shards import TensorShard, state_name
from finetune_worker.rollout.generation import Pause
from finetune_worker.strategies.base import Strategy


class EngineReference:
    """Keeps this rank's shards of the reference's trainable weights on the host, and swaps them in to score.

    Make it while the engine has the reference's weights. Every rank must call the same methods in the same order.
    """

    def __init__(self, strategy: Strategy) -> None:
        self._strategy, self._device = strategy, strategy.setup.group.device
        self._names = {state_name("weight", name) for name in strategy.setup.model_spec.trainable}
        # An engine that cannot swap its weights refuses here, and not in the first step.
        strategy.weights_changed()
        weights = self._weights_in(strategy.state())
        self._reference, self._policy = HostBuffer(weights), HostBuffer(weights)
        self._reference.copy_from(weights)

    def log_probs(self, batches: Sequence[MicroBatch], pause: Pause) -> list[Tensor | None]:
        """Returns the targets' log-probabilities on the device, for each of this rank's micro-batches on the host.

        An entry is None on a rank that never computes a loss, such as an early pipeline stage. Call it between steps,
        and not inside `Offload.to_host`.
        """
        on_device = [batch.to(self._device) for batch in batches]
        found: dict[int, Tensor] = {}

        def keep(log_probs: Tensor, _is_likeliest: Tensor, batch: MicroBatch) -> Tensor:
            pause()
            found[id(batch)] = log_probs.contiguous()
            return log_probs.new_zeros(1)

        with self.swapped_in():
            self._strategy.measure(on_device, keep)
        return [found.get(id(batch)) for batch in on_device]

    @contextmanager
    def swapped_in(self) -> Iterator[None]:
        """The engine has the reference's weights inside this block.

        After an exception the attempt ends, and a last save reads the policy from the host. Swapping back then would
        take collectives, which the other ranks are not in.
        """
        if not self._strategy.live_state.is_in_engine:
            raise RuntimeError("The reference model cannot score while the engine's state is on the host.")
        state = self._strategy.state()
        weights = self._weights_in(state)
        self._policy.copy_from(weights)
        copies = iter(self._policy.tensors)
        self._strategy.live_state.switch_to(
            [TensorShard(each.name, each.offsets, next(copies)) if each.name in self._names else each for each in state]
        )
        self._load(self._reference, weights)
        with heartbeat.during("scoring with the reference model"):
            yield
        self._load(self._policy, weights)
        self._strategy.live_state.switch_to(None)

    def _load(self, source: HostBuffer, weights: list[Tensor]) -> None:
        if self._device.type == "cuda":
            # Engines have streams of their own, which may still be reading the weights.
            torch.cuda.synchronize()
        source.copy_to(weights)
        self._strategy.weights_changed()

    def _weights_in(self, state: list[TensorShard]) -> list[Tensor]:
        return [shard.view.detach() for shard in state if shard.name in self._names]
