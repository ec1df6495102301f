"""Estimates what generating on the trainer's own devices adds to a rank's memory, in bytes."""

import math

from finetune_api import how
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.planner.sizes import NF4_BYTES, JobSizes
from finetune_worker.rollout.sampler import CACHED_PER_MICRO_BATCH_TOKEN

_FP32 = 4


def held_throughout(sizes: JobSizes, settings: how.Strategy, ranks: int) -> float:
    """Returns the bytes that sampling takes during training too."""
    if not sizes.samples_on_ranks:
        return 0
    width, parameters = DTYPES[settings.precision].itemsize, sizes.parameters
    # The policy's copy and the reference model share what they can, with each other and with ddp.
    trainable_copies = (settings.type != "ddp" or width < _FP32) + sizes.needs.keeps_initial_model
    frozen = (parameters.frozen * width + parameters.quantized * NF4_BYTES) * (settings.type != "ddp")
    if not sizes.max_staleness:
        return parameters.trainable * width * trainable_copies + frozen
    # The sampler runs beside training, on each version of the policy that an episode may still be using.
    trainable_copies += sizes.max_staleness + 1
    return parameters.trainable * width * trainable_copies + frozen + _rollouts(sizes, settings, ranks)


def held_in_a_turn(sizes: JobSizes, settings: how.Strategy, ranks: int) -> float:
    """Returns the further bytes that a sampler takes while training waits for it."""
    if not sizes.samples_on_ranks:
        return 0
    rollouts = _rollouts(sizes, settings, ranks) if sizes.needs.samples and not sizes.max_staleness else 0
    answers = _decoding(sizes, settings, sizes.answers / ranks, sizes.longest_answer) if sizes.answers else 0
    return max(rollouts, answers)


def _rollouts(sizes: JobSizes, settings: how.Strategy, ranks: int) -> float:
    count = min(sizes.batch_rows * (sizes.max_staleness + 1), sizes.episodes_at_once or math.inf)
    return _decoding(sizes, settings, count / ranks, sizes.longest_sequence)


def _decoding(sizes: JobSizes, settings: how.Strategy, count: float, longest: int) -> float:
    """Returns the bytes that a rank takes to generate `count` sequences of up to `longest` tokens."""
    most = CACHED_PER_MICRO_BATCH_TOKEN * (settings.micro_batch_tokens or 0)
    sequences = max(1, min(math.ceil(count), most // longest))
    cache = sequences * longest * sizes.kv_cache_per_token * DTYPES[settings.precision].itemsize
    # Sampling a token makes a few copies of its logits.
    return cache + 4 * sequences * sizes.vocabulary * _FP32
