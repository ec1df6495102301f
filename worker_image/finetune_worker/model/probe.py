"""Checks at start-up that the fast paths give what the model's own forward pass gives, and turns on those that do."""

import logging
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from finetune_worker import seeds
from finetune_worker.data.batches import MicroBatch
from finetune_worker.data.rows import TokenSequence
from finetune_worker.errors import InvalidModel
from finetune_worker.model import attention, fused
from finetune_worker.model.scorer import Scorer
from finetune_worker.seam import Setup

log = logging.getLogger(__name__)

_PROBE_LENGTH = 8
_WINDOWS = ("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "index_topk")
# Mean differences in log-probability: between the two paths, and from changing a neighbouring sequence.
TOLERANCES = {torch.float32: (1e-4, 1e-5), torch.float16: (0.03, 0.01), torch.bfloat16: (0.2, 0.05)}

Run = Callable[[MicroBatch], Tensor]


@torch.no_grad()
def choose_path(scorer: Scorer, setup: Setup, run: Run | None = None) -> None:
    """Every rank calls this, and runs the same passes. `run` calls the scorer through an engine's wrapper."""
    run = run or scorer
    vocabulary = scorer.model.config.get_text_config().vocab_size
    first, other, second = (_random_sequence(index, vocabulary, setup) for index in range(3))

    sibling = _with_another_end(second, vocabulary)

    def pack(*sequences: TokenSequence) -> MicroBatch:
        return MicroBatch.of(sequences, scorer.packs).to(setup.group.device)

    scorer.eval()
    attention.shortcomings.clear()
    alters_logits = _agreed(setup, _alters_logits(scorer, run, pack(second)))
    alone, convolves = _watching_convolutions(scorer.model, lambda: run(pack(second)))
    sibling_alone = run(pack(sibling))
    _require_causal(setup, alone, sibling_alone)
    obstacle = _known_obstacle(scorer.model, convolves, setup.longest_sequence)
    if not obstacle:
        scorer.set_packing(True)
        apart = torch.cat([alone, sibling_alone])
        packed, repacked = (run(pack(neighbour, second, sibling))[-len(apart) :] for neighbour in (first, other))
        obstacle = _agreed(setup, _measured_obstacle(apart, packed, repacked, setup.dtype))
        if obstacle:
            scorer.set_packing(False)
    scorer.chunks_head = not alters_logits
    scorer.one_pass_dtype = setup.dtype if _allows_one_pass(scorer, setup) else None
    scorer.train()
    if counts := fused.fuse(scorer.model, setup.dtype):
        log.info("Fused: %s.", ", ".join(f"{count} {kind}" for kind, count in counts.items()))
    if obstacle:
        log.info("Sequences are not packed, which is slower, because %s.", obstacle)
    if alters_logits:
        log.info("Logits are not computed in chunks, which takes more memory, because %s.", alters_logits)


def _allows_one_pass(scorer: Scorer, setup: Setup) -> bool:
    layer = scorer.model.get_output_embeddings()
    trains = any(weight.requires_grad for weight in layer.parameters())
    is_plain = type(layer).forward is torch.nn.Linear.forward
    # In fp16 a gradient has to be taken at the loss scale, which only the backward pass brings.
    return is_plain and setup.dtype != torch.float16 and (setup.weighs_targets_equally or not trains)


def _agreed(setup: Setup, objection: str | None) -> str | None:
    return next(filter(None, setup.group.control.exchange(objection)), None)


def _random_sequence(index: int, vocabulary: int, setup: Setup) -> TokenSequence:
    length = min(_PROBE_LENGTH, setup.longest_sequence)
    ids = seeds.hash_each(np.arange(length), seeds.derive("probe", index)) % np.uint64(vocabulary)
    return TokenSequence.of(ids.tolist(), [True] * length)


def _with_another_end(sequence: TokenSequence, vocabulary: int) -> TokenSequence:
    ids = sequence.ids.copy()
    ids[len(ids) // 2 :] = (ids[len(ids) // 2 :] + vocabulary // 2) % vocabulary
    return TokenSequence(ids, sequence.supervised)


def _require_causal(setup: Setup, scores: Tensor, with_another_end: Tensor) -> None:
    """A model that sees its targets has a falling loss, and learns nothing that it could generate."""
    changes = (scores - with_another_end)[: (len(scores) + 1) // 2 - 1].abs()
    problem = None
    if len(changes) and changes.mean() > TOLERANCES[setup.dtype][0]:
        problem = (
            f"In {setup.blueprint.files.source} a token sees those after it, so it cannot learn to predict them. "
            "Only causal language models train."
        )
    if problem := _agreed(setup, problem):
        raise InvalidModel(problem)


def _watching_convolutions(model: Any, run: Callable[[], Tensor]) -> tuple[Tensor, bool]:
    """Also says whether text passes through one. Those of an audio tower do not count."""
    called: list[bool] = []
    with ExitStack() as hooks:
        # Their owners, which often use the weight without calling the convolution.
        for module in model.modules():
            if any(isinstance(child, torch.nn.Conv1d) for child in module.children()):
                hooks.enter_context(module.register_forward_hook(lambda *_: called.append(True)))
        return run(), bool(called)


def _alters_logits(scorer: Scorer, run: Run, batch: MicroBatch) -> str | None:
    """Puts large logits where the output layer's would be, and sees whether they come out unchanged."""
    # Chunks would call its modules a different number of times on each rank, and draw its dropout twice.
    if isinstance(scorer.model.get_output_embeddings(), LoraLayer):
        return "the output layer has an adapter"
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


def _known_obstacle(model: Any, convolves: bool, longest_sequence: int) -> str | None:
    """What a short probe cannot see."""
    config = model.config.get_text_config()
    # Recurrent layers have a short convolution in front, or else no attention interface.
    if convolves:
        return "the model has recurrent or convolutional layers"
    if not model.is_backend_compatible():
        return "the model's attention cannot be replaced"
    for name in _WINDOWS:
        window = getattr(config, name, None)
        if isinstance(window, int) and 0 < window < longest_sequence:
            return f"the data has sequences longer than the model's {name} of {window}"
    if hasattr(config, "index_block_size") and set(getattr(config, "layer_types", None) or ()) - {"full_attention"}:
        return "the model's attention picks blocks of tokens by their place in the batch"
    if any(kind in str(getattr(config, "rope_parameters", "")) for kind in ("dynamic", "longrope")):
        return "the model's rotary embedding depends on the sequence's length"
    if getattr(config, "attn_temperature_tuning", False):
        return "the model's attention is scaled by each token's place in the batch"
    return None


def _measured_obstacle(alone: Tensor, packed: Tensor, repacked: Tensor, dtype: torch.dtype) -> str | None:
    between_paths, from_neighbour = TOLERANCES[dtype]
    if attention.shortcomings:
        return f"the model's attention {' and '.join(sorted(attention.shortcomings))}"
    if not (packed - repacked).abs().mean() <= from_neighbour:
        return "packed sequences affect each other in this model"
    if not (packed - alone).abs().mean() <= between_paths:
        return "a packed sequence does not score as it does in the model's own forward pass"
    return None
