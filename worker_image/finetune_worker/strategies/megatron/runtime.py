"""Sets up Megatron's process-wide state: its patches, its process groups and its random generators."""

from datetime import timedelta

import torch
from megatron.core import parallel_state, tensor_parallel

from finetune_api.how import Parallelism
from finetune_worker.common import seeds
from finetune_worker.distributed.group import COLLECTIVE_TIMEOUT, Group
from finetune_worker.strategies.megatron import compat, on_cpu


def start(group: Group, degrees: Parallelism) -> None:
    if group.device.type == "cpu":
        on_cpu.apply_patches()
    compat.apply_patches()
    # Megatron's order of the ranks is the mesh's. It takes the context-parallel ranks for data-parallel ones.
    parallel_state.initialize_model_parallel(
        degrees.tensor,
        degrees.pipeline,
        expert_model_parallel_size=degrees.expert,
        expert_tensor_parallel_size=1,
        create_gloo_process_groups=False,
        distributed_timeout_minutes=COLLECTIVE_TIMEOUT // timedelta(minutes=1),
    )


def seed_step(rank: int) -> None:
    """Seeds Megatron's random generators for one step.

    Ranks with the same data-parallel rank share the training loop's seed. They apply dropout to different activations,
    so each needs a seed of its own.
    """
    # The seed is halved to leave room for the offsets that Megatron adds.
    tensor_parallel.model_parallel_cuda_manual_seed(seeds.derive("megatron", torch.initial_seed(), rank) // 2)
