"""A frozen model beside the policy, such as a teacher. Each rank holds it whole, and scores a share of the tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.distributed as dist
from torch import Tensor

from finetune_worker.common import heartbeat
from finetune_worker.common.errors import Diverged
from finetune_worker.compat.torch_private import foreach_copy_
from finetune_worker.data.micro_batches import micro_batches
from finetune_worker.data.rows import TokenSequence, count_supervised
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.whole_model import whole_model
from finetune_worker.rollout.generation import Pause
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.measuring import evaluating
from finetune_worker.strategies.probe import enable_fast_paths


class ScoringModel:
    """Every rank must call the same methods in the same order."""

    def __init__(self, model_spec: ModelSpec, setup: Setup) -> None:
        self._setup, self._source = setup, model_spec.files.source
        with heartbeat.while_data_moves(f"loading {self._source}"):
            self._model = LogProbModel(whole_model(model_spec, setup.dtype, setup.group.device, {})[0])
        model_spec.files.require_unchanged()
        enable_fast_paths(self._model, replace(setup, blueprint=model_spec))

    def log_probs(self, sequences: Sequence[TokenSequence], pause: Pause) -> Tensor:
        """Gives every rank the log-probabilities of all these sequences' targets, one sequence after another."""
        group, model = self._setup.group, self._model
        counts = [count_supervised([sequence]) for sequence in sequences]
        known = torch.zeros(sum(counts), device=group.device)
        of_sequences = known.split(counts)
        max_tokens, pads_up_to = self._setup.micro_batch_limits(model.packs, model.pads_up_to)
        rows = [[sequence] for sequence in sequences]
        with evaluating(model, group.device):
            for batch in micro_batches(rows, group.rank, group.size, max_tokens, pads_up_to=pads_up_to):
                if batch.weight:
                    pause()
                    own = [of_sequences[number] for number in batch.numbers.tolist()]
                    foreach_copy_(own, list(model(batch.to(group.device)).split(list(map(len, own)))))
                    heartbeat.beat()
        dist.all_reduce(known)
        if not known.isfinite().all():
            raise Diverged(f"The log-probabilities of {self._source} are not finite. Try another strategy.precision.")
        return known
