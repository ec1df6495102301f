"""Refuses a job whose model or adapter vLLM cannot load, before any pod has tried."""

from collections.abc import Iterator
from typing import Any

from peft import LoraConfig
from peft.tuners.lora import LoraLayer, ParamWrapper

from finetune_api.spec import Spec
from finetune_worker.common.errors import JobError

# The values that vLLM's --max-lora-rank takes, apart from 1.
_RANK_LIMITS = (8, 16, 32, 64, 128, 256, 320, 512)


class InvalidRollouts(JobError):
    """The job's sampler cannot serve its model."""


def require_vllm_loads(spec: Spec, model: Any, lora: LoraConfig | None, is_fp32_on_gpu: bool) -> None:
    """`model` has the adapter that `lora` describes. Nothing is refused unless the job's rollouts use vLLM."""
    if spec.rollout_replicas and spec.rollouts.engine == "vllm":
        for problem, cure in _obstacles(spec, model, lora, is_fp32_on_gpu):
            raise InvalidRollouts(f"vLLM cannot {problem}. {cure}, or set rollouts.engine: builtin.")


def rank_limit(lora: LoraConfig, model: Any) -> int | None:
    """Returns the lowest --max-lora-rank that takes the adapter, if any does."""
    return next((limit for limit in _RANK_LIMITS if limit >= _highest_rank(lora, model)), None)


def _highest_rank(lora: LoraConfig, model: Any) -> int:
    ranks = (layer.r["default"] for layer in model.modules() if isinstance(layer, LoraLayer))
    return max([lora.r, *(lora.rank_pattern or {}).values(), *ranks])


def _obstacles(spec: Spec, model: Any, lora: LoraConfig | None, is_fp32_on_gpu: bool) -> Iterator[tuple[str, str]]:
    if spec.model.quantization == "nf4":
        yield "quantize the base model as model.quantization: nf4 does", "Leave the quantization out"
    heads, degree = getattr(model.config.get_text_config(), "num_attention_heads", 0), spec.rollouts.tensor_parallel
    if isinstance(heads, int) and heads % degree:
        yield f"divide the model's {heads} attention heads by rollouts.tensorParallel: {degree}", "Choose a divisor"
    if lora:
        yield from _adapter_obstacles(lora, model, is_continued=spec.model.adapter is not None)
    if lora and is_fp32_on_gpu:
        yield "run an adapter in fp32 on a GPU", "Set strategy.precision to bf16 or fp16"


def _adapter_obstacles(lora: LoraConfig, model: Any, is_continued: bool) -> Iterator[tuple[str, str]]:
    def naming(problem: str, field: str, cure: str) -> tuple[str, str]:
        # A continued adapter brings its settings, and the job has none.
        if is_continued:
            return f"{problem} (model.adapter)", "Merge that adapter into its base"
        return f"{problem} ({field})", cure

    if lora.modules_to_save:
        yield naming("load an adapter with layers that are trained whole", "lora.alsoTrain", "Leave those out")
    if any(isinstance(layer, ParamWrapper) for layer in model.modules()):
        problem = "load an adapter on the experts, which PEFT stores for all experts in one tensor"
        yield naming(problem, "lora.targets", "Name only attention's projections")
    if not rank_limit(lora, model):
        problem = f"load an adapter of rank {_highest_rank(lora, model)}"
        yield naming(problem, "lora.rank", f"Lower it to {_RANK_LIMITS[-1]}")
