"""Builds this rank's part of the model: one pipeline stage, sharded over the tensor-parallel ranks."""

from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from torch import Tensor
from torch.nn.functional import linear, pad

from finetune_worker.data.context_shares import of_all_targets
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.models import lm_head
from finetune_worker.strategies.base import Setup
from finetune_worker.strategies.megatron import compat
from finetune_worker.strategies.megatron.config import transformer_config, windows_of
from finetune_worker.strategies.megatron.dispatcher import SortingDispatcher
from finetune_worker.strategies.megatron.families import Architecture
from finetune_worker.strategies.megatron.layers import PackedSequences, checkpoint_selectively, pipeline_stage_layers


class PipelineStage(GPTModel):
    """A GPTModel that uses transformers' rotary frequencies, and computes logits only where the loss mask is set."""

    def __init__(self, setup: Setup, architecture: Architecture, meta_model: Any) -> None:
        model_config, rotary = meta_model.config, meta_model.model.rotary_emb
        config = transformer_config(setup, architecture, meta_model)
        super().__init__(
            config,
            pipeline_stage_layers(config, architecture, windows_of(meta_model)),
            vocab_size=model_config.vocab_size + -model_config.vocab_size % config.tensor_model_parallel_size,
            max_sequence_length=setup.longest_sequence,
            pre_process=parallel_state.is_pipeline_first_stage(),
            post_process=parallel_state.is_pipeline_last_stage(),
            share_embeddings_and_output_weights=model_config.tie_word_embeddings,
            position_embedding_type="none",
        )
        for moe in (layer.mlp for layer in self.decoder.layers if layer.is_moe_layer):
            compat.set_dispatcher(moe, SortingDispatcher(moe.ep_group, config.moe_router_topk))
        if setup.checkpoints_selectively:
            checkpoint_selectively(self.decoder.layers)
        self.register_buffer("_frequencies", rotary.inv_freq.float().repeat(2), persistent=False)
        self._temperature, self._weighs_targets_equally = setup.temperature, setup.weighs_targets_equally
        self._padding_id = meta_model.get_input_embeddings().padding_idx
        self._vocabulary_shard = self.vocab_size // self.tp_group.size()
        first_token = self._vocabulary_shard * self.tp_group.rank()
        # This many of the rank's vocabulary rows are real tokens. The rest are padding that makes the shards equal.
        self.local_vocabulary = max(0, min(self._vocabulary_shard, model_config.vocab_size - first_token))
        self.to(setup.group.device)

    def forward(self, batch: MicroBatch, with_greedy: bool = False) -> Tensor:
        """Returns the targets' log-probabilities on the last pipeline stage, and the hidden states on the others."""
        own = batch.share or batch
        hidden = self._run_layers(own)
        return of_all_targets(self._log_probs(hidden, own, with_greedy), batch) if self.post_process else hidden

    def _run_layers(self, batch: MicroBatch) -> Tensor:
        # Sequence parallelism divides the tokens equally among the tensor-parallel ranks. Nothing reads the padding.
        padding = -len(batch.ids) % self.tp_group.size()
        angles = torch.outer(batch.positions.float(), self._frequencies)
        rotation = angles.cos().to(self.config.params_dtype), angles.sin().to(self.config.params_dtype)
        return self.decoder(
            self._embed(pad(batch.ids, (0, padding))) if self.pre_process else None,
            attention_mask=None,
            packed_seq_params=PackedSequences(layout=batch.layout, tokens=len(batch.ids), rotation=rotation),
        )

    def _log_probs(self, hidden: Tensor, batch: MicroBatch, with_greedy: bool) -> Tensor:
        hidden = tensor_parallel.gather_from_sequence_parallel_region(hidden).squeeze(1)
        hidden = hidden.index_select(0, batch.predictors)
        if not with_greedy and self._fuses_head:
            head: Any = SimpleNamespace(weight=self._head_weight, bias=None)
            return lm_head.fused_logprobs(hidden, head, batch.targets, hidden.dtype, temperature=self._temperature)
        logprobs_of = self._token_logprobs_with_greedy if with_greedy else self._token_logprobs
        return lm_head.chunked_logprobs(logprobs_of, hidden, batch.targets, self._vocabulary_shard)

    @property
    def _head_weight(self) -> Tensor:
        tied = self.share_embeddings_and_output_weights
        return self.shared_embedding_or_output_weight() if tied else self.output_layer.weight

    @property
    def _fuses_head(self) -> bool:
        # In fp16 a gradient must be computed at the loss scale, which is known only in the backward pass.
        suits_model = self.tp_group.size() == 1 and self.config.params_dtype != torch.float16
        return suits_model and (self._weighs_targets_equally or not self._head_weight.requires_grad)

    def _embed(self, ids: Tensor) -> Tensor:
        hidden = self.embedding(ids[None], position_ids=None)
        if not hidden.requires_grad:
            # Megatron's activation checkpointing skips the backward pass of a layer whose input needs no gradient, even
            # if the layer has an adapter.
            return hidden.requires_grad_(self.config.recompute_granularity is not None)
        if self._padding_id is None:
            return hidden
        # transformers does not train the padding token's embedding, although that token often ends every turn.
        is_padding = ids.chunk(self.tp_group.size())[self.tp_group.rank()] == self._padding_id
        return torch.where(is_padding[:, None, None], hidden.detach(), hidden)

    def _token_logprobs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return -tensor_parallel.vocab_parallel_cross_entropy(self._logits(hidden), targets)

    def _token_logprobs_with_greedy(self, hidden: Tensor, targets: Tensor) -> Tensor:
        logits = self._logits(hidden)
        # The argmax comes first, because the cross-entropy overwrites the logits.
        is_likeliest = self._argmax(logits) == targets
        log_probs = -tensor_parallel.vocab_parallel_cross_entropy(logits, targets)
        return torch.stack([log_probs, is_likeliest.float()], dim=1)

    def _argmax(self, logits: Tensor) -> Tensor:
        """Returns the likeliest tokens over all tensor-parallel ranks. The first of equal logits wins, as in torch."""
        local_best, indices = logits.max(-1)
        best = local_best.to(torch.float32, copy=True)
        dist.all_reduce(best, dist.ReduceOp.MAX, self.tp_group)
        tokens = torch.where(local_best == best, indices + self.tp_group.rank() * logits.shape[1], self.vocab_size)
        dist.all_reduce(tokens, dist.ReduceOp.MIN, self.tp_group)
        return tokens

    def _logits(self, hidden: Tensor) -> Tensor:
        """Returns the logits for this rank's shard of the vocabulary, at the job's temperature."""
        logits = linear(hidden, self._head_weight)
        if self.local_vocabulary < logits.shape[1]:
            logits[:, self.local_vocabulary :] = -torch.inf
        return lm_head.at_temperature(logits, self._temperature)
