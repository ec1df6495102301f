"""Checks at start-up that the fast paths give what the model's own forward pass gives, and turns on those that do."""

import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from finetune_worker import seeds
from finetune_worker.data.batches import MicroBatch
from finetune_worker.data.rows import TokenSequence
from finetune_worker.model import attention
from finetune_worker.model.scorer import Scorer
from finetune_worker.seam import Setup

log = logging.getLogger(__name__)

_PROBE_LENGTH = 8
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")
# Mean differences in log-probability: between the two paths, and from changing a neighbouring sequence.
_TOLERANCES = {torch.float32: (1e-4, 1e-5), torch.float16: (0.03, 0.01), torch.bfloat16: (0.2, 0.05)}

Run = Callable[[MicroBatch], Tensor]


@torch.no_grad()
def choose_path(scorer: Scorer, setup: Setup, run: Run | None = None) -> None:
    """Every rank calls this, and runs the same passes. `run` calls the scorer through an engine's wrapper."""
    run = run or scorer
    vocabulary = scorer.model.config.get_text_config().vocab_size
    first, other, second = (_random_sequence(index, vocabulary, setup) for index in range(3))

    def pack(*sequences: TokenSequence) -> MicroBatch:
        return MicroBatch.pack(sequences, setup.group.device)

    scorer.eval()
    alters_logits = _agreed(setup, _alters_logits(scorer, run, pack(second)))
    obstacle = _known_obstacle(scorer.model, setup.longest_sequence)
    if not obstacle:
        alone = run(pack(second))
        scorer.set_packing(True)
        packed, repacked = (run(pack(neighbour, second))[-len(alone) :] for neighbour in (first, other))
        obstacle = _agreed(setup, _measured_obstacle(alone, packed, repacked, setup.dtype))
        if obstacle:
            scorer.set_packing(False)
    scorer.chunks_head = not alters_logits
    scorer.train()
    if obstacle:
        log.info("Sequences are not packed, which is slower, because %s.", obstacle)
    if alters_logits:
        log.info("Logits are not computed in chunks, which takes more memory, because %s.", alters_logits)


def _agreed(setup: Setup, objection: str | None) -> str | None:
    return next(filter(None, setup.group.control.exchange(objection)), None)


def _random_sequence(index: int, vocabulary: int, setup: Setup) -> TokenSequence:
    length = min(_PROBE_LENGTH, setup.longest_sequence)
    ids = seeds.hash_each(np.arange(length), seeds.derive("probe", index)) % np.uint64(vocabulary)
    return TokenSequence.of(ids.tolist(), [True] * length)


def _alters_logits(scorer: Scorer, run: Run, batch: MicroBatch) -> str | None:
    """Puts large logits where the output layer's would be, and sees whether they come out unchanged."""
    planted: list[Tensor] = []
    returned: list[Tensor] = []

    def plant(_module: Any, _inputs: Any, logits: Tensor) -> Tensor:
        planted.append(torch.linspace(-90, 90, logits.shape[-1]).to(logits).expand_as(logits))
        return planted[0].clone()

    with (
        scorer.model.get_output_embeddings().register_forward_hook(plant),
        scorer.model.register_forward_hook(lambda _module, _inputs, output: returned.append(output.logits)),
    ):
        run(batch)
    unchanged = len(planted) == 1 and torch.equal(planted[0].float(), returned[0].float())
    return None if unchanged else "the model scales or caps them after its output layer"


def _known_obstacle(model: Any, longest_sequence: int) -> str | None:
    """What a short probe cannot see."""
    config = model.config.get_text_config()
    # Recurrent layers have a short convolution in front, or else no attention interface.
    if any(isinstance(module, torch.nn.Conv1d) for module in model.modules()):
        return "the model has recurrent or convolutional layers"
    if not model.is_backend_compatible():
        return "the model's attention cannot be replaced"
    for name in _WINDOWS:
        window = getattr(config, name, None)
        if isinstance(window, int) and 0 < window < longest_sequence:
            return f"the data has sequences longer than the model's {name} of {window}"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "the model's rotary embedding depends on the sequence's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "the model's attention is scaled by each token's place in the batch"
    return None


def _measured_obstacle(alone: Tensor, packed: Tensor, repacked: Tensor, dtype: torch.dtype) -> str | None:
    between_paths, from_neighbour = _TOLERANCES[dtype]
    if attention.shortcomings:
        return f"the model's attention {' and '.join(sorted(attention.shortcomings))}"
    if not (packed - repacked).abs().mean() <= from_neighbour:
        return "packed sequences affect each other in this model"
    if not (packed - alone).abs().mean() <= between_paths:
        return "a packed sequence does not score as it does in the model's own forward pass"
    return None
