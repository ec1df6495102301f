"""Checks each fast path against the model's own forward pass at start-up, and turns on the paths that agree."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from finetune_worker.common import seeds
from finetune_worker.common.errors import InvalidModel
from finetune_worker.data.media.items import MediaSpan
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.rows import TokenSequence
from finetune_worker.models import attention, fused_layers
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.logit_transform import UNCHANGED, LogitTransform
from finetune_worker.models.media.families import family_of
from finetune_worker.models.media.forward import SplitForward
from finetune_worker.models.media.stock_forward import StockForward
from finetune_worker.models.packing_limits import fixed_rotary_length, packing_obstacle, sliding_windows
from finetune_worker.strategies.base import Setup

log = logging.getLogger(__name__)

_PROBE_LENGTH = 10
# Each pair bounds a mean difference in log-probability. The first bound is between a fast path and the model's own
# forward pass. The second is on the effect of changing another sequence in the same micro-batch.
TOLERANCES = {torch.float32: (1e-4, 1e-5), torch.float16: (0.03, 0.01), torch.bfloat16: (0.2, 0.05)}

Forward = Callable[[MicroBatch], Tensor]


@torch.no_grad()
def enable_fast_paths(log_prob_model: LogProbModel, setup: Setup, forward: Forward | None = None) -> None:
    """Turns on packing or padding, chunked logits and fused layers, as far as they are right for this model.

    It also sets the job's temperature. Every rank must call this, and all of them run the same micro-batches.
    `forward` calls the log-prob model through the engine's wrapper, if there is one.
    """
    forward = forward or log_prob_model
    vocabulary = log_prob_model.model.config.get_text_config().vocab_size
    length = min(_PROBE_LENGTH, setup.longest_sequence)
    first, other = (random_sequence(index, length, vocabulary) for index in range(2))
    # This sequence is shorter than the other two, so that it needs padding in a micro-batch with either.
    second = random_sequence(2, length - length // 4, vocabulary)
    same_prefix = _with_another_suffix(second, vocabulary)

    def micro_batch(*sequences: TokenSequence) -> MicroBatch:
        return MicroBatch.of(sequences, log_prob_model.packs).to(setup.group.device)

    def beside(neighbour: TokenSequence) -> Tensor:
        return forward(micro_batch(neighbour, second, same_prefix))[-len(expected) :]

    if setup.model_spec.takes_media and setup.media:
        family = family_of(log_prob_model.model)
        log_prob_model.media = (
            SplitForward(family, setup.dtype) if family else StockForward(setup.media.processor, setup.dtype)
        )
    log_prob_model.eval()
    transform, chunking_obstacle = _fit_logit_transform(log_prob_model, forward, micro_batch(second))
    chunking_obstacle = _first_on_any_rank(setup, chunking_obstacle)
    alone, convolves = _detect_convolutions(log_prob_model.model, lambda: forward(micro_batch(second)))
    same_prefix_alone = forward(micro_batch(same_prefix))
    _require_causal(setup, alone, same_prefix_alone)
    expected = torch.cat([alone, same_prefix_alone])
    obstacle = packing_obstacle(log_prob_model.model, convolves, setup.longest_sequence)
    obstacle = obstacle or (log_prob_model.media.packing_obstacle if log_prob_model.media else None)
    if not obstacle:
        log_prob_model.set_packing(True)
        with attention.probing():
            measured = _measured_obstacle(expected, beside(first), beside(other), setup.dtype, "packed")
        obstacle = _first_on_any_rank(
            setup, _attention_obstacle(log_prob_model.model, setup.longest_sequence) or measured
        )
    if not obstacle and log_prob_model.media:
        obstacle = _first_on_any_rank(setup, _media_obstacle(log_prob_model, setup, forward, [same_prefix, second]))
    if obstacle:
        log_prob_model.set_packing(False)
        log_prob_model.packing_obstacle = obstacle
        padding_obstacle = _first_on_any_rank(
            setup, _measured_obstacle(expected, beside(first), beside(other), setup.dtype, "padded")
        )
        log_prob_model.pads_up_to = (
            0 if padding_obstacle else min(setup.longest_sequence, fixed_rotary_length(log_prob_model.model))
        )
        _log_padding(obstacle, padding_obstacle, log_prob_model.pads_up_to, setup.longest_sequence)
    if chunking_obstacle:
        log.info("Logits are not computed in chunks, which takes more memory, because %s.", chunking_obstacle)
    else:
        log_prob_model.chunks_head, log_prob_model.logit_transform = True, transform
    log_prob_model.fused_head_dtype = setup.dtype if _allows_fused_head(log_prob_model, setup) else None
    # The checks above ran at 1, since a low temperature would magnify rounding beyond their tolerances.
    log_prob_model.temperature = setup.temperature
    log_prob_model.train()
    if counts := fused_layers.fuse(log_prob_model.model, setup.dtype):
        log.info("Fused: %s.", ", ".join(f"{count} {kind}" for kind, count in counts.items()))


def _log_padding(obstacle: str, padding_obstacle: str | None, pads_up_to: int, longest_sequence: int) -> None:
    log.info("Sequences are not packed, because %s.", obstacle)
    if padding_obstacle:
        log.info("Each has a micro-batch of its own, which is much slower, because %s.", padding_obstacle)
    elif pads_up_to < longest_sequence:
        log.info("Those of up to %d tokens are padded side by side. A longer one has a micro-batch alone.", pads_up_to)
    else:
        log.info("They are padded side by side, sorted by length.")


def _allows_fused_head(log_prob_model: LogProbModel, setup: Setup) -> bool:
    layer = log_prob_model.model.get_output_embeddings()
    trains = any(weight.requires_grad for weight in layer.parameters())
    is_plain = type(layer).forward is torch.nn.Linear.forward
    # In fp16 a gradient must be computed at the loss scale, which is known only in the backward pass.
    return is_plain and setup.dtype != torch.float16 and (setup.weighs_targets_equally or not trains)


def _first_on_any_rank(setup: Setup, obstacle: str | None) -> str | None:
    """Returns the first obstacle that any rank has found, so that all ranks choose the same path."""
    return next(filter(None, setup.group.control.all_gather(obstacle)), None)


def random_sequence(index: int, length: int, vocabulary: int) -> TokenSequence:
    ids = seeds.hash_each(np.arange(length), seeds.derive("probe", index)) % np.uint64(vocabulary)
    return TokenSequence.of(ids.tolist(), [True] * length)


def _with_another_suffix(sequence: TokenSequence, vocabulary: int) -> TokenSequence:
    ids = sequence.ids.copy()
    ids[len(ids) // 2 :] = (ids[len(ids) // 2 :] + vocabulary // 2) % vocabulary
    return TokenSequence(ids, sequence.supervised)


def _require_causal(setup: Setup, scores: Tensor, with_another_suffix: Tensor) -> None:
    """Refuses a model in which a token sees later ones. Its loss would fall, but it would not learn to generate."""
    changes = (scores - with_another_suffix)[: (len(scores) + 1) // 2 - 1].abs()
    problem = None
    if len(changes) and changes.mean() > TOLERANCES[setup.dtype][0]:
        problem = (
            f"In {setup.model_spec.files.source} a token sees those after it, so it cannot learn to predict them. "
            "Only causal language models train."
        )
    if problem := _first_on_any_rank(setup, problem):
        raise InvalidModel(problem)


def _detect_convolutions(model: Any, forward: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Returns the result of `forward`, and whether text ran through a convolution. An audio tower does not count."""
    called: list[bool] = []
    with ExitStack() as hooks:
        # The hooks go on the parent modules, which often use a convolution's weight without calling the convolution.
        for module in model.modules():
            if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
                hooks.enter_context(module.register_forward_hook(lambda *_: called.append(True)))
        return forward(), bool(called)


def _fit_logit_transform(
    log_prob_model: LogProbModel, forward: Forward, batch: MicroBatch
) -> tuple[LogitTransform, str | None]:
    """Injects known logits at the output layer, to find how the model scales or caps them afterwards.

    Returns that transform, and the reason why logits cannot be computed in chunks, if there is one.
    """
    # Chunking would call an adapter's modules a different number of times on each rank, and draw its dropout twice.
    if isinstance(log_prob_model.model.get_output_embeddings(), LoraLayer):
        return UNCHANGED, "the output layer has an adapter"
    injected: list[Tensor] = []
    returned: list[Tensor] = []

    def inject(_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
        injected.append(LogitTransform.probe_logits(logits))
        return injected[0].clone()

    with (
        log_prob_model.model.get_output_embeddings().register_forward_hook(inject),
        log_prob_model.model.register_forward_hook(lambda _module, _inputs, output: returned.append(output.logits)),
    ):
        forward(batch)
    if len(injected) != 1 or not log_prob_model.ran_head_on_targets:
        return UNCHANGED, "the model does not call its output layer once on all tokens"
    if transform := LogitTransform.fit(injected[0], returned[0]):
        return transform, None
    return UNCHANGED, "the model does more than scale or cap them after its output layer"


def _attention_obstacle(model: Any, longest_sequence: int) -> str | None:
    """Says why packing would be wrong, if it would, from the options that the layers passed to packed attention.

    Comparing results is not enough, because the probe's sequences are shorter than a sliding window.
    """
    if attention.unsupported_requests:
        return f"the model's attention {' and '.join(sorted(attention.unsupported_requests))}"
    requested = {
        layer: window for layer, window in attention.requested_windows.items() if window and window < longest_sequence
    }
    if requested != sliding_windows(model, longest_sequence):
        return "the model's attention does not name the sliding windows that its configuration has"
    return None


def _media_obstacle(
    log_prob_model: LogProbModel, setup: Setup, forward: Forward, texts: list[TokenSequence]
) -> str | None:
    """Gives the texts a blank picture or clip, and compares the last one's scores alone and packed with the others."""
    assert setup.media
    media, kind = setup.media, min(setup.media.kinds)
    blank = media.processor.prepare(kind, media.processor.blank(kind))
    sequences = []
    for text in texts:
        start = len(text) // 4
        span = MediaSpan(kind, blank.key, start, start + len(blank.ids))
        supervised = np.insert(text.supervised, start, np.zeros(len(blank.ids), dtype=np.bool_))
        sequences.append(TokenSequence(np.insert(text.ids, start, blank.ids), supervised, media=(span,)))

    def scores(sequences: list[TokenSequence], packs: bool) -> Tensor:
        log_prob_model.set_packing(packs)
        return forward(media.attach(MicroBatch.of(sequences, packs), {blank.key: blank}).to(setup.group.device))

    alone = scores(sequences[-1:], packs=False)
    if (scores(sequences, packs=True)[-len(alone) :] - alone).abs().mean() <= TOLERANCES[setup.dtype][0]:
        return None
    return "a packed sequence with a picture or a clip does not score as it does alone"


def _measured_obstacle(
    alone: Tensor, beside: Tensor, beside_other: Tensor, dtype: torch.dtype, arrangement: str
) -> str | None:
    """Says why sequences cannot share a micro-batch, if a sequence's log-probabilities change when they do."""
    between_paths, from_neighbour = TOLERANCES[dtype]
    if not (beside - beside_other).abs().mean() <= from_neighbour:
        return f"{arrangement} sequences affect each other in this model"
    if not (beside - alone).abs().mean() <= between_paths:
        return f"a {arrangement} sequence does not score as it does in the model's own forward pass"
    return None
