"""The estimate of a GPU's memory is near the bytes that a step keeps alive, for models of their real size."""

from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from transformers import AutoConfig, AutoModelForCausalLM

from finetune_api.status import DataCounts
from finetune_worker.data.dataset import DataSummary
from finetune_worker.data.rows import TokenSequence
from finetune_worker.methods.base import Needs
from finetune_worker.models import lora as adapters
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.planner.activations import trace
from finetune_worker.planner.forecast import forecast
from finetune_worker.planner.sizes import JobSizes
from tests.support import live_bytes
from tests.support.cases import first_of_kind, in_matrix
from tests.support.engines import build, on_ranks
from tests.support.models import DELTA_NET, EXPERTS
from tests.support.real_sizes import MODELS
from tests.support.reference import logits

LENGTH, PROMPT = 1024, 256
DATA = DataSummary(
    counts=DataCounts(rows=1),
    longest_sequence=LENGTH,
    largest_id=0,
    turn_end_ids=[],
    file_size=0,
    list_sizes={},
    tokens=LENGTH,
    supervised_tokens=LENGTH,
    warnings=[],
)
# These settings make a tiny model of each family, on which the probe runs.
TINY = {"qwen3_moe": EXPERTS, "qwen3_5_text": DELTA_NET, "gpt_oss": {"num_local_experts": 4}}
ADAPTERS = {"whole": None, "lora": {"rank": 16}, "lora-on-head": {"targets": ["q_proj", "lm_head"]}}


def estimated_and_counted(spec, group, folder, ranks):
    if spec.lora and "lm_head" in spec.lora.targets:
        # In a job, only a saved adapter can have LoRA on the head.
        adapters.is_projection = lambda _: True
    under_ddp = spec.model_copy(update={"strategy": spec.strategy.model_copy(update={"type": "ddp"})})
    path = live_bytes.probed_path(build(under_ddp, group, weighs_targets_equally=True)._model.module)
    dist.destroy_process_group()
    # Each rank gets two full micro-batches.
    count = 2 * ranks * spec.strategy.micro_batch_tokens // LENGTH
    ids = np.random.default_rng(0).integers(2, 30_000, (count, LENGTH))
    rows = [[TokenSequence.with_spans(row, [(PROMPT, LENGTH)])] for row in ids.tolist()]
    tokens = {"tokens": count * LENGTH, "supervised_tokens": count * (LENGTH - PROMPT)}
    data = DATA.model_copy(update={"counts": DataCounts(rows=count), **tokens})
    workers = {"nodes": 1, "resources": {"limits": {"nvidia.com/gpu": ranks}}}
    spec = type(spec).model_validate(spec.to_dict() | {"workers": workers, "training": {"batchSize": count}})
    plan = forecast(spec, files := ModelFiles(folder, "the test"), data, memory=None).plan
    counted = live_bytes.peak_bytes(spec, files, rows, ranks, path, plan.keeps_whole_gradients)
    return plan.estimate.state + plan.estimate.micro_batch, counted


def case(kind, name, adapter, *strategy):
    return kind(name, ADAPTERS[adapter], *strategy, id="-".join(map(str, (name, adapter, *strategy))))


SOME = ("llama-3-8b", "gemma-3-4b", "gpt-oss-20b")
CASES = [
    case(first_of_kind, "llama-3-1b", "lora", "ddp", 1, 16384, "full"),
    *(case(in_matrix, name, "lora", "ddp", 1, 8192, "none") for name in MODELS),
    *(case(in_matrix, name, "lora", "ddp", 1, 16384, "full") for name in SOME),
    *(case(in_matrix, name, "whole", "fsdp", 8, 8192, "none") for name in SOME),
    *(case(in_matrix, name, "whole", "fsdp", 8, 16384, "full") for name in ("llama-3-8b", "gpt-oss-20b")),
    *(case(in_matrix, name, "lora", "ddp", 1, 8192, "selective") for name in SOME),
    case(in_matrix, "llama-3-8b", "whole", "fsdp", 8, 16384, "selective"),
    case(in_matrix, "llama-3-1b", "whole", "ddp", 1, 16384, "selective"),
    case(in_matrix, "llama-3-8b", "lora", "fsdp", 8, 16384, "full"),
    *(case(in_matrix, name, "whole", "ddp", 1, 8192, "none") for name in ("llama-3-1b", "gemma-3-4b")),
    case(in_matrix, "llama-3-1b", "lora-on-head", "ddp", 1, 8192, "full"),
]


@pytest.mark.parametrize(("name", "lora", "engine", "ranks", "tokens", "checkpointing"), CASES)
def test_it_is_within_15_percent(make_trial, tiny_model, tmp_path, name, lora, engine, ranks, tokens, checkpointing):
    family, sizes = MODELS[name]
    AutoConfig.for_model(family, **sizes).save_pretrained(tmp_path)
    strategy = {"type": engine, "microBatchTokens": tokens, "activationCheckpointing": checkpointing}
    trial = make_trial(tiny_model(family, **TINY.get(family, {})), lora=lora, strategy=strategy | {"precision": "bf16"})
    ((estimated, counted),) = on_ranks(trial, 1, estimated_and_counted, tmp_path, ranks)
    print(
        name,
        lora,
        engine,
        checkpointing,
        f"{estimated / 2**30:.1f} GiB estimated, {counted / 2**30:.1f} counted: {estimated / counted - 1:+.0%}",
    )
    assert estimated == pytest.approx(counted, rel=0.15)


def traced_sizes(spec, _group):
    model_spec = ModelSpec(spec, ModelFiles(Path(spec.model.path), "the test"))
    return JobSizes.of(model_spec.outline, spec, DATA, Needs()).activations()


@pytest.mark.matrix
@pytest.mark.simulated_cuda
def test_a_rank_on_a_gpu_counts_the_activations_that_finetune_check_does(make_trial):
    on_gpu, on_cpu = (on_ranks(make_trial(simulated_cuda=each), 1, traced_sizes)[0] for each in (True, False))
    assert on_gpu == on_cpu
    assert on_gpu.all_layers == 2 * on_gpu.largest_layer > 0


def test_a_model_that_needs_values_to_run_is_not_traced_and_no_trace_changes_the_model(tiny_model):
    model = AutoModelForCausalLM.from_pretrained(tiny_model())
    before = logits(model)
    assert trace(model, has_dropout=True)
    model.model.norm.register_forward_hook(lambda _module, _inputs, output: output * output.max().item() ** 0)
    assert trace(model, has_dropout=True) is None
    torch.testing.assert_close(logits(model), before)
