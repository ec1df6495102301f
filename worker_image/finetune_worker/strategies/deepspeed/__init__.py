"""DeepSpeed's ZeRO. Its own engine reduces, clips and steps; this package configures it and names its shards."""

from finetune_worker.strategies.deepspeed.strategy import DeepSpeed

STRATEGY = DeepSpeed
