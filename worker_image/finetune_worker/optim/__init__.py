"""The optimizer's mathematics: AdamW with clipping, the learning rate's schedule and fp16's loss scale."""
