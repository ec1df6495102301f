"""Holds our patches of megatron-core and our uses of its private names. Those for a CPU alone are in `on_cpu`."""

import logging
import warnings
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.transformer import attention
from megatron.core.transformer.moe import moe_utils
from torch import Tensor

from finetune_worker.compat.patching import replace


def apply_patches() -> None:
    """Patches megatron-core for the rest of the process."""
    silence_warnings()
    disable_compilation()
    avoid_transformer_engine()


def silence_warnings() -> None:
    """Megatron's warnings advise settings that a job cannot change."""
    warnings.filterwarnings("ignore", module=r"megatron\.")
    logging.getLogger("megatron").setLevel(logging.ERROR)


def disable_compilation() -> None:
    """Megatron would compile its small functions for each new number of tokens, and workers may have no compiler.

    With `strategy.compile`, `fusions` has graphs for any number of tokens, and runs them in spite of this.
    """
    torch.compiler.set_stance("force_eager")


def avoid_transformer_engine() -> None:
    """Turns off the two functions that Megatron takes from Transformer Engine whenever that is installed."""
    # `replace` does not suit here: without Transformer Engine, Megatron uses this name but never defines it.
    moe_utils.te_general_gemm = None
    replace(attention, "SplitAlongDim", None)


def remove_bias(layer: torch.nn.Module) -> None:
    """Takes the bias out of a linear layer or a router. Megatron's configuration has one switch for all biases."""
    replace(layer, "bias", None)


def set_dispatcher(moe: torch.nn.Module, dispatcher: object) -> None:
    """Gives an MoELayer another token dispatcher. Megatron's configuration can only name one of its own."""
    replace(moe, "token_dispatcher", dispatcher)


def set_gradient_reduction(weight: Any, *, replicated: bool, expert: bool) -> None:
    """Sets the attributes of a parameter that tell Megatron over which ranks to sum its gradient."""
    # Each tensor-parallel rank sees only some tokens or heads, so a replicated weight's gradient is summed over them.
    weight.sequence_parallel = replicated
    # False sums the gradient over the ranks that hold the same experts. Megatron sets it only under expert
    # parallelism, but tensor-parallel ranks that each hold all the experts need it too.
    weight.allreduce = not expert


def owned_range(optimizer: DistributedOptimizer, weight: Tensor) -> slice:
    """Returns the elements of a flattened parameter that this rank updates. Megatron has no public way to ask."""
    owned = optimizer._get_model_param_range_map(weight)["param"]
    return slice(owned.start, owned.end)


def optimizer_config(offloads: bool) -> OptimizerConfig:
    """Returns the distributed optimizer's configuration. One that `offloads` keeps no master weights on the GPU."""
    config = OptimizerConfig(use_distributed_optimizer=True, optimizer_cpu_offload=offloads)
    # This derived field leaves the master weights to the inner optimizer. The public option that sets it,
    # use_precision_aware_optimizer, crashes without Transformer Engine.
    replace(config, "use_precision_aware_optimizer_no_fp8_or_ds_fp8", offloads)
    return config


def offload_to_cpu(optimizer: DistributedOptimizer) -> None:
    """Replaces the inner AdamW by one that keeps the master weights and the moments on the host.

    The parameter groups hold only this rank's shards by now. A HybridDeviceOptimizer that was given to the constructor
    would first have copied the whole parameters to the host.
    """
    offloading = HybridDeviceOptimizer(
        optimizer.optimizer.param_groups,
        offload_fraction=1.0,
        cpu_optimizer_cls=torch.optim.AdamW,
        param_update_in_fp32=True,
        overlap_cpu_optimizer_d2h_h2d=False,
    )
    replace(optimizer, "optimizer", offloading)
