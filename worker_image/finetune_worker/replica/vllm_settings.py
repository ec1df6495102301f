"""The flags and variables with which vLLM samples from the trainer's distribution, and from nothing else."""

import json
from pathlib import Path

from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.replica.base_model import BaseModel
from finetune_worker.rollout.vllm_limits import rank_limit

SERVED_NAME = "base"
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}

# The user's own variables replace these.
DEFAULT_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    # vLLM's own processes talk to each other without a key, so they stay off the pod's address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    # The model's files have been fetched by then, at the commit that the run has pinned.
    "HF_HUB_OFFLINE": "1",
}


def arguments(base: BaseModel, model_spec: ModelSpec, socket_file: Path) -> list[str]:
    values = {
        # vLLM's key does not guard the routes that reload weights, so it gets no port.
        "--uds": socket_file,
        "--served-model-name": SERVED_NAME,
        "--dtype": _DTYPES[base.precision],
        "--max-model-len": base.context_length,
        "--tensor-parallel-size": base.spec.rollouts.tensor_parallel,
        # By default, log-probabilities leave the temperature out.
        "--logprobs-mode": "processed_logprobs",
        # By default, the model's generation_config.json would add its own top_p, top_k and penalties.
        "--generation-config": "vllm",
        # A folder that also has Mistral's own files would be read from those.
        **dict.fromkeys(("--config-format", "--load-format", "--tokenizer-mode"), "hf"),
        "--hf-overrides": json.dumps({"tie_word_embeddings": False}) if model_spec.unties else None,
    }
    switches = ["--language-model-only", "--enable-prompt-tokens-details", "--disable-uvicorn-access-log"]
    switches += ["--trust-remote-code"] * base.files.trusts_code
    if lora := model_spec.lora:
        switches.append("--enable-lora")
        # Each version that may be in use has a slot, and so has the next while it loads.
        values |= {"--max-lora-rank": rank_limit(lora, model_spec.outline), "--max-loras": base.spec.max_staleness + 2}
    pairs = (word for flag, value in values.items() if value is not None for word in (flag, str(value)))
    return ["serve", str(base.files.folder), *pairs, *switches]


def variables(model_spec: ModelSpec, api_key: str) -> dict[str, str]:
    routes = "VLLM_ALLOW_RUNTIME_LORA_UPDATING" if model_spec.lora else "VLLM_SERVER_DEV_MODE"
    return {"VLLM_API_KEY": api_key, routes: "1"}
