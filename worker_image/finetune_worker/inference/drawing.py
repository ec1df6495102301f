"""Draws tokens from a seed, so that they depend on neither the batch nor the device."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad

from finetune_worker.common import seeds


def draw(logits: Tensor, keys: NDArray[np.uint64], position: int | NDArray[np.int64]) -> Tensor:
    """Draws a token for each row by the Gumbel-max trick: first a block of the vocabulary, then a token in it.

    That takes few random numbers, and rounding changes the winner far more rarely than with a cumulative sum.
    `position` counts from a completion's first token, and is one for all rows or one for each.
    """
    width = math.isqrt(logits.shape[1] - 1) + 1
    blocks = pad(logits, (0, width**2 - logits.shape[1]), value=-torch.inf).view(-1, width, width)
    bits = seeds.hash_each(2 * width * np.reshape(position, (-1, 1)) + np.arange(2 * width), keys[:, None])
    uniform = ((bits >> np.uint64(12)) + 0.5) / 2**52
    noise = torch.from_numpy(-np.log(-np.log(uniform))).to(logits.dtype).to(logits.device, non_blocking=True)
    among, within = noise.split(width, 1)
    block = (blocks.logsumexp(2) + among).argmax(1)
    return block * width + (blocks[torch.arange(len(block), device=block.device), block] + within).argmax(1)
