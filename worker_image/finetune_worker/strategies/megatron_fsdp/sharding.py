"""Wraps a meta model in Megatron-FSDP as `strategy.fsdp.sharding` asks. The weights have no values yet."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import allocate, decoder_layers
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.megatron_fsdp.compat import (
    DistributedDataParallelConfig,
    FSDPDistributedIndex,
    MegatronFSDP,
    MixedPrecisionPolicy,
)

_SHARDING_STRATEGIES = {
    "full": "optim_grads_params",
    "hybrid": "optim_grads_params",
    "grad-op": "optim_grads",
    "none": "no_shard",
}


def wrap(log_prob_model: LogProbModel, setup: Setup) -> Any:
    sharding, device = setup.spec.strategy.fsdp.sharding, setup.group.device
    for weight in log_prob_model.parameters():
        weight.data = weight.data.to(setup.dtype)
    if sharding == "none":
        allocate(log_prob_model, device)
    else:
        _use_placeholder_storage(log_prob_model, device)
    layers = decoder_layers(log_prob_model.model)
    layer_size = max(sum(weight.numel() for weight in layer.parameters()) for layer in layers or [log_prob_model])
    config = DistributedDataParallelConfig(
        data_parallel_sharding_strategy=_SHARDING_STRATEGIES[sharding],
        overlap_grad_reduce=True,
        overlap_param_gather=True,
        bucket_size=layer_size,
        # The default prefetches half a billion weights, and lets a billion gradients queue. On a CPU nothing is
        # overlapped, because the collectives would only take cores and memory from the computation.
        suggested_communication_unit_size=layer_size if device.type == "cuda" else 0,
    )
    return MegatronFSDP(
        log_prob_model,
        _distributed_index(setup),
        config,
        # In fp32 the model's weights serve as the master weights, so they need no copy.
        MixedPrecisionPolicy(None if setup.dtype == torch.float32 else torch.float32, torch.float32),
        # An FSDP unit is gathered for each micro-batch even if its weights are replicated, so those modes get none.
        fsdp_unit_modules=list({type(layer) for layer in layers}) if sharding in ("full", "hybrid") else [],
        device=device,
        # This option sums the gradients over the ranks instead of averaging them.
        calculate_per_token_loss=True,
    )


def _use_placeholder_storage(model: torch.nn.Module, device: torch.device) -> None:
    """Backs each weight by one expanded element. Megatron-FSDP's own handling of meta tensors unties tied weights."""
    for weight in model.parameters():
        placeholder = torch.zeros((), dtype=weight.dtype, device=device).expand(weight.shape)
        torch.utils.swap_tensors(weight, torch.nn.Parameter(placeholder, weight.requires_grad))


def _distributed_index(setup: Setup) -> Any:
    group, sharding = setup.group, setup.spec.strategy.fsdp.sharding
    if sharding == "hybrid" and (replicas := setup.mesh.replicas(sharding)) > 1:
        sizes = {"replicate": replicas, "shard": group.size // replicas, "tensor": 1}
        world = dist.group.WORLD
        hybrid = {"dp_outer_dim": "replicate", "hybrid_fsdp_group": world, "hybrid_fsdp_expt_group": world}
    else:
        sizes, hybrid = {"shard": group.size, "tensor": 1}, {}
    mesh = init_device_mesh(group.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
    # Megatron-FSDP recognises experts by name and requires a mesh for them. We shard them like every other weight.
    return FSDPDistributedIndex(mesh, dp_shard_dim="shard", tp_dim="tensor", expt_device_mesh=mesh, **hybrid)
