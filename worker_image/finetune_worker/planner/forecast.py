"""Forecasts a job's memory and the size of its checkpoints for `finetune check`, without reading any weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from typing import Any

import torch
from peft import LoraConfig

from finetune_api.spec import Spec
from finetune_worker import methods
from finetune_worker.compat.hub_kernels import forbid_hub_kernels
from finetune_worker.data.dataset import DataSummary
from finetune_worker.distributed.gpu_check import check_gpus
from finetune_worker.models import scoring_models
from finetune_worker.models.files import ModelFiles
from finetune_worker.models.loaders import load_config
from finetune_worker.models.lora import lora_config
from finetune_worker.models.media.freezing import Freezing
from finetune_worker.models.model_spec import empty_model, find_wrapper, inject_adapter
from finetune_worker.models.modules_to_save import is_named
from finetune_worker.models.saved_adapter import read_lora_config
from finetune_worker.planner.estimate import CHECKPOINT_BYTES_PER_WEIGHT, Topology
from finetune_worker.planner.hardware import Hardware
from finetune_worker.planner.media_limits import require_supported
from finetune_worker.planner.plan import Plan, plan
from finetune_worker.planner.serving import vllm_warnings
from finetune_worker.planner.sizes import JobSizes
from finetune_worker.rollout.functions import require_python
from finetune_worker.rollout.vllm_limits import require_vllm_loads


@dataclass(frozen=True)
class Forecast:
    plan: Plan
    checkpoint_bytes: int
    # What would keep vLLM from serving an adapter that the job does not merge, and a context too long to fit.
    warnings: list[str] = field(default_factory=list)


def forecast(
    spec: Spec,
    files: ModelFiles,
    data: DataSummary,
    memory: int | None,
    continues_media: bool = False,
    scorers: Mapping[str, ModelFiles] | None = None,
) -> Forecast:
    """Plans the job for this machine, unless the job asks for GPUs that the machine lacks.

    `memory`, if given, replaces the memory that a rank has here. With `continues_media`, the job's parent took media.
    `scorers` has the files of the method's scoring models.
    """
    if takes_media := bool(data.media or spec.model.audio_encoder or continues_media):
        require_supported(spec, has_media=bool(data.media))
    # A profile may bring GPUs that are unknown here. There are then at least as many as the parallel degrees need.
    nodes, degrees = spec.workers.nodes, spec.strategy.parallelism
    ranks = Topology(nodes, next(each for each in count(spec.workers.processes) if degrees.divides(nodes * each)))
    if check_gpus().devices:
        hardware = Hardware.of(torch.device("cuda", 0), 1 if spec.workers.gpus else ranks.count)
    else:
        hardware = Hardware("cuda", None, "") if spec.workers.gpus else Hardware.of(torch.device("cpu"), ranks.count)
    if memory:
        hardware = replace(hardware, memory=memory, limit_name="--memory")
    needs = methods.load(spec.method).needs(spec)
    require_python("metric", spec.evaluation.metrics)
    model, lora = _meta_model(spec, files, takes_media)
    sizes = JobSizes.of(model, spec, data, needs, takes_media)
    scoring_models.require_able_to_score(scorers or {}, files, sizes.longest_scored)
    frozen = (empty_model(load_config(each), each) for each in (scorers or {}).values())
    sizes = replace(sizes, scoring_parameters=scoring_models.count_parameters(frozen))
    checkpoint_bytes = sizes.parameters.trainable * CHECKPOINT_BYTES_PER_WEIGHT
    exports_adapter = not (spec.output.merge or spec.model.audio_encoder)
    warnings = vllm_warnings(lora, model, bool(files.adapter)) if lora and exports_adapter else []
    chosen = plan(spec.strategy, sizes, ranks, hardware)
    require_vllm_loads(spec, model, lora, chosen.settings.precision == "fp32" and hardware.device == "cuda")
    return Forecast(chosen, checkpoint_bytes, [*warnings, *filter(None, [chosen.warning])])


def _meta_model(spec: Spec, files: ModelFiles, takes_media: bool) -> tuple[Any, LoraConfig | None]:
    forbid_hub_kernels()
    config = load_config(files)
    model = empty_model(config, files, takes_media)
    freezing = Freezing.of(spec, model, takes_media)
    lora: LoraConfig | None = None
    if files.adapter:
        lora = read_lora_config(files.adapter, model, find_wrapper(config, model, files))
    elif spec.lora:
        lora = lora_config(spec.lora, model, freezing)
    if lora:
        saved = [*(lora.modules_to_save or ()), *freezing.trained_whole]
        names = (name for name, _ in model.named_modules())
        inject_adapter(model, lora, [name for name in names if any(is_named(name, each) for each in saved)])
    freezing.apply(model)
    return model, lora
