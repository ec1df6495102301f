"""Decides what fsdp keeps whole through a step, with the memory that the chosen settings leave."""

import math
from dataclasses import dataclass

from finetune_api import how
from finetune_worker.planner.estimate import Topology, whole_gradients, whole_layers
from finetune_worker.planner.hardware import Hardware
from finetune_worker.planner.sizes import JobSizes

# Other programs need a host's memory too, so a job that names fsdp there keeps layers only up to this share of it.
_SHARE_OF_A_HOST = 0.05


@dataclass(frozen=True)
class Kept:
    gradients: bool = False
    weights: bool = False
    extra_bytes: int = 0


def kept_whole(
    settings: how.Strategy, is_named: bool, sizes: JobSizes, ranks: Topology, hardware: Hardware, spare: float
) -> Kept:
    """`is_named` says whether the job chose the engine itself. `spare` is infinite if the memory is not known."""
    parameters = sizes.parameters
    gradients, layers = whole_gradients(sizes, settings, ranks), whole_layers(sizes, settings, ranks)
    # A user who names a sharded engine to train all weights wants the gradients sharded too.
    may_keep_gradients = not is_named or parameters.trainable < parameters.frozen + parameters.quantized
    keeps_gradients = may_keep_gradients and gradients <= spare
    spare -= gradients * keeps_gradients
    if is_named and hardware.device == "cpu":
        spare = min(spare, (hardware.memory or 0) * _SHARE_OF_A_HOST)
    keeps_weights = settings.offload == "none" and 0 < layers <= spare < math.inf
    return Kept(keeps_gradients, keeps_weights, gradients * keeps_gradients + layers * keeps_weights)
