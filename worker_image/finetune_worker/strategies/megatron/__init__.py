"""megatron-core's GPTModel, gradient buffers, distributed optimizer and pipeline schedule."""

import warnings

with warnings.catch_warnings():
    # Megatron warns several times over of each optional package that it lacks.
    warnings.simplefilter("ignore")
    from finetune_worker.strategies.megatron.strategy import Megatron

STRATEGY = Megatron
