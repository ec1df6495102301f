"""A step of one of our engines, as the training loop runs it."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from benchmarks.gpu_model.work import LONGEST_SEQUENCE, LORA_RANK, MICRO_BATCH_TOKENS, RANKS, Job, rows
from finetune_api.spec import Spec
from finetune_worker import strategies
from finetune_worker.distributed.group import Group
from finetune_worker.methods.sft import loss_function
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.strategies.base import Setup

ENGINES = {
    "ddp": {"type": "ddp"},
    "fsdp": {"type": "fsdp"},
    # As `fsdp`, without the room to keep the layers gathered.
    "fsdp-lean": {"type": "fsdp"},
    "deepspeed": {"type": "deepspeed"},
    "megatron": {"type": "megatron"},
}


def prepare(job: Job, folder: Path, engine: str) -> tuple[Callable[[], None], float]:
    """Returns the step, and the fewest bytes that a rank could send for it in this mode."""
    settings = {"precision": "bf16", "microBatchTokens": MICRO_BATCH_TOKENS, "activationCheckpointing": "none"}
    spec = Spec.model_validate(
        {
            "model": {"path": str(folder)},
            "data": {"train": [{"path": "unused.jsonl"}]},
            **({"lora": {"rank": LORA_RANK}} if job.has_lora else {}),
            "strategy": ENGINES[engine] | settings,
            "workers": {"nodes": RANKS},
        }
    )
    model_spec, group = ModelSpec(spec, ModelFiles(folder, str(folder))), _group()
    model_spec.fill = lambda shard: None
    room = {"keeps_whole_gradients": True, "keeps_whole_weights": engine == "fsdp"}
    setup = Setup(spec, group, model_spec, LONGEST_SEQUENCE, weighs_targets_equally=True, **room)
    strategy, step_rows = strategies.load(spec.strategy.type)(setup), rows()
    assert strategy.packs, "the probe has not turned the fast path on"
    batches, loss_of = strategy.micro_batches(step_rows), loss_function(step_rows)

    def step() -> None:
        loss = strategy.accumulate([batch.to(group.device) for batch in batches], loss_of)
        (_, _, strategy.summed_squares), _ = group.sum([loss, torch.tensor(1.0), strategy.gradient_squares()], [False])
        strategy.update(1e-4, 1.0)

    return step, _least_sent(engine, model_spec, len(batches))


def _least_sent(engine: str, model_spec: ModelSpec, micro_batches: int) -> float:
    """Weights travel in bf16, and gradients in fp32."""
    trainable = sum(map(math.prod, model_spec.trainable.values()))
    weights, in_layers = (
        sum(weight.numel() for weight in part.parameters())
        for part in (model_spec.outline, model_spec.outline.model.layers)
    )
    besides_the_reduction = {
        "ddp": 4 * trainable,
        # Each pass gathers each layer, and the other weights could stay.
        "fsdp-lean": 2 * (weights + (2 * micro_batches - 1) * in_layers),
        "fsdp": 2 * weights,
        # Stage 2 has no whole gradients to accumulate in, so it reduces those of each micro-batch.
        "deepspeed": (2 + 4 * (micro_batches - 1)) * trainable,
        "megatron": 2 * trainable,
    }
    return (4 * trainable + besides_the_reduction[engine]) * (RANKS - 1) / RANKS


def _group() -> Any:
    control = SimpleNamespace(all_gather=lambda value: [value] * RANKS)
    group = SimpleNamespace(rank=0, size=RANKS, nodes=1, leads=True, device=torch.device("cuda", 0), control=control)
    group.sum, group.totals = partial(Group.sum, group), partial(Group.totals, group)
    return group
