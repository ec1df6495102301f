"""The learning rate of each step."""

import math
from fractions import Fraction

from finetune_api.spec import Spec


def learning_rate(spec: Spec, step: int, total_steps: int) -> float:
    """Returns the rate of a step, counted from 1. It equals that of transformers' scheduler at index `step - 1`."""
    done, ratio = step - 1, spec.training.warmup_ratio
    # The ratio is parsed from text, because 0.1 * 30 is a little over 3 in floating point.
    warmup = math.ceil(Fraction(str(ratio)) * total_steps) if ratio else spec.training.warmup_steps
    if done < warmup:
        return spec.learning_rate * (done / warmup)
    progress = (done - warmup) / max(1, total_steps - warmup)
    factors = {"constant": 1.0, "linear": 1 - progress, "cosine": 0.5 * (1 + math.cos(math.pi * progress))}
    return spec.learning_rate * factors[spec.training.schedule]
