"""Chooses where a job generates."""

from collections.abc import Callable

from finetune_worker.rollout.generation import Generation, GenerationSetup
from finetune_worker.rollout.in_batches import BatchGeneration
from finetune_worker.rollout.on_ranks import RankGeneration
from finetune_worker.rollout.on_replicas import ReplicaGeneration
from finetune_worker.rollout.policy_copy import PolicyCopy
from finetune_worker.serving.chat_format import ChatFormat


def generation_for(setup: GenerationSetup, chat: ChatFormat, policy_copy: Callable[[], PolicyCopy]) -> Generation:
    """`policy_copy` is called only if the ranks need a whole copy of the model."""
    spec = setup.launch.spec
    if spec.rollout_replicas:
        return ReplicaGeneration(setup)
    if spec.agent or spec.max_staleness:
        return RankGeneration(setup, policy_copy(), chat)
    return BatchGeneration(setup, policy_copy())
