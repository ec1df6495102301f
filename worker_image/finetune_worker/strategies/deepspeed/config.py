"""Translates a job's settings into a DeepSpeed configuration."""

from typing import Any

import torch

from finetune_worker.distributed.buckets import bucket_elements
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.strategies.base import Setup


def config_for(setup: Setup, model: Any) -> dict[str, Any]:
    """Returns the configuration. `model` must not be partitioned yet, because its shapes size the buffers."""
    return {
        # This size only feeds DeepSpeed's own counters. The training loop controls gradient accumulation.
        "train_micro_batch_size_per_gpu": 1,
        "managed_gradient_accumulation": False,
        # ZeRO stage 3 can only average gradients over the ranks, not sum them.
        "gradient_allreduce_op": "mean" if setup.spec.strategy.deepspeed.stage == 3 else "sum",
        "gradient_clipping": setup.spec.training.max_grad_norm,
        # Without the check, ZeRO stages 1 and 2 apply a bf16 gradient that is not finite.
        "bf16": {"enabled": setup.dtype == torch.bfloat16, "check_grad_overflow": True},
        # The training loop does the loss scaling.
        "fp16": {"enabled": setup.dtype == torch.float16, "loss_scale": 1},
        "data_types": {"grad_accum_dtype": "fp32", "keep_in_fp32_modules": []},
        "communication_data_type": "fp32",
        # DeepSpeed's own CPU optimizer would have to be compiled.
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": _zero_config(setup, model),
        # This timer waits for the GPU twice a step.
        "timers": {"throughput": {"enabled": False}},
    }


def _zero_config(setup: Setup, model: Any) -> dict[str, Any]:
    settings = setup.spec.strategy
    layer_size = max(
        sum(weight.numel() for weight in module.parameters()) for module in decoder_layers(model) or [model]
    )
    bucket_size = bucket_elements(layer_size)
    zero: dict[str, Any] = {
        "stage": settings.deepspeed.stage,
        "reduce_bucket_size": bucket_size,
        # DeepSpeed refuses this at stage 1, which reduces once a step, unless it counts the micro-batches itself.
        "overlap_comm": settings.deepspeed.stage > 1,
    }
    if settings.deepspeed.stage == 3:
        zero |= {
            "sub_group_size": bucket_size,
            # One layer is gathered ahead, and none is kept from the forward pass for the backward pass.
            "stage3_prefetch_bucket_size": layer_size,
            "stage3_max_live_parameters": 2 * layer_size,
            "stage3_max_reuse_distance": 0,
            "stage3_param_persistence_threshold": 0,
            # We make whole layers the leaf modules, and DeepSpeed's default leaf classes would lie inside them.
            "leaf_module": {"classes": []},
        }
    offload = {"device": "cpu", "pin_memory": setup.group.device.type == "cuda"}
    if settings.offload != "none":
        zero["offload_optimizer"] = offload
    if settings.offload == "all":
        zero["offload_param"] = offload
    return zero
