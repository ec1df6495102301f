"""Computes the log-probabilities of the target tokens, without ever holding all the logits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from finetune_worker.models.logit_transform import UNCHANGED, LogitTransform

# About this many logits are held at once, on each type of device.
CHUNK_LOGITS = {"cpu": 2**24, "cuda": 2**28}


def at_temperature(logits: Tensor, temperature: float) -> Tensor:
    """Divides the logits in fp32, as the samplers do."""
    return logits if temperature == 1 else logits.float() / temperature


def token_logprobs(logits: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(logits.float(), targets, reduction="none")


def token_logprobs_with_greedy(logits: Tensor, targets: Tensor) -> Tensor:
    """Returns [targets, 2]: each target's log-probability, and 1 if greedy decoding would have chosen it."""
    return torch.stack([token_logprobs(logits, targets), (logits.argmax(-1) == targets).float()], dim=1)


def chunked_logprobs(
    logprobs_of: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor, vocabulary: int
) -> Tensor:
    """Calls `logprobs_of(hidden, targets)` on a few rows at a time.

    All chunks but the last use activation checkpointing, so the backward pass computes their logits again.
    """
    rows = _chunk_rows(hidden, vocabulary)
    *earlier, last = zip(hidden.split(rows), targets.split(rows), strict=True)
    parts = [checkpoint(logprobs_of, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in earlier]
    return torch.cat([*parts, logprobs_of(*last)])


def fused_logprobs(
    hidden: Tensor,
    layer: torch.nn.Linear,
    targets: Tensor,
    dtype: torch.dtype,
    transform: LogitTransform = UNCHANGED,
    temperature: float = 1.0,
) -> Tensor:
    """Returns `token_logprobs` of the layer's logits, chunk by chunk, and computes each logit only once.

    The temperature applies after the transform. If the layer trains, the loss must give every target the same weight.
    """
    bias = None if layer.bias is None else layer.bias.to(dtype)
    with torch.autocast(hidden.device.type, enabled=False):
        weight = layer.weight.to(dtype)
        return _FusedLinearCrossEntropy.apply(hidden.to(dtype), weight, bias, targets, transform, temperature)


class _FusedLinearCrossEntropy(torch.autograd.Function):
    """The LM head fused with the cross-entropy.

    The forward pass computes each chunk's gradients while it has that chunk's logits, as if every log-probability had
    the weight -1 in the loss. The backward pass only rescales them.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        temperature: float,
    ) -> Tensor:
        log_probs, grad_hidden = hidden.new_empty(len(hidden), 1, dtype=torch.float32), torch.empty_like(hidden)
        grad_weight = torch.empty_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(weight[:, 0]) if ctx.needs_input_grad[2] else None
        rows = _chunk_rows(hidden, len(weight))
        chunks = zip(*(whole.split(rows) for whole in (hidden, targets[:, None], log_probs, grad_hidden)), strict=True)
        for index, (states, target_ids, chunk_log_probs, grad_states) in enumerate(chunks):
            logits = torch.nn.functional.linear(states, weight, bias).float()
            derivative = transform.apply_with_derivative(logits, weight.dtype)
            if temperature != 1:
                logits.div_(temperature)
            torch.gather(torch.log_softmax(logits, 1, out=logits), 1, target_ids, out=chunk_log_probs)
            grad_logits = logits.exp_().scatter_(1, target_ids, chunk_log_probs.expm1()).to(weight.dtype)
            if transform != UNCHANGED:
                grad_logits.mul_(derivative)
            torch.mm(grad_logits, weight, out=grad_states)
            if grad_weight is not None:
                grad_weight.addmm_(grad_logits.T, states, beta=min(index, 1))
            if grad_bias is not None:
                grad_bias += grad_logits.sum(0)
            del logits, grad_logits, derivative
        ctx.save_for_backward(grad_hidden, grad_weight, grad_bias)
        ctx.temperature = temperature
        return log_probs.squeeze(1)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, *layer_grads = ctx.saved_tensors
        # The temperature's derivative is a constant, so it costs less here than in each chunk's logits.
        grad_output = grad_output if ctx.temperature == 1 else grad_output / ctx.temperature
        # These are scaled in place, and detached so that autograd takes their memory over instead of copying it.
        scaled = (None if part is None else part.mul_(-grad_output[0]).detach() for part in layer_grads)
        return (grad_hidden * -grad_output[:, None]).to(grad_hidden.dtype), *scaled, None, None, None


def _chunk_rows(hidden: Tensor, vocabulary: int) -> int:
    """Returns the rows in a chunk. Chunks are equal, since a short last one would read the whole head for little."""
    chunks = math.ceil(len(hidden) * vocabulary / CHUNK_LOGITS[hidden.device.type])
    return max(1, math.ceil(len(hidden) / max(1, chunks)))
