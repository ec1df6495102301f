"""What `auto` and absent strategy settings mean on a given device."""

import torch

from finetune_api.how import Strategy

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_MICRO_BATCH_TOKENS = {"cpu": 1024, "cuda": 4096}


def engine(strategy: Strategy) -> str:
    return "ddp" if strategy.type == "auto" else strategy.type


def dtype(strategy: Strategy, device: torch.device) -> torch.dtype:
    if strategy.precision == "auto":
        return torch.bfloat16 if device.type == "cuda" else torch.float32
    return _DTYPES[strategy.precision]


def micro_batch_tokens(strategy: Strategy, device: torch.device) -> int:
    return strategy.micro_batch_tokens or _MICRO_BATCH_TOKENS[device.type]
