"""NVIDIA's Megatron-FSDP, the standalone package, around a transformers model."""

from finetune_worker.strategies.megatron_fsdp.strategy import MegatronFsdp

STRATEGY = MegatronFsdp
