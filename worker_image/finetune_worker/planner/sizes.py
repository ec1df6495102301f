"""The sizes of a job that the memory estimate needs, taken from a meta model and the dataset's summary."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from peft.tuners.lora import LoraLayer

from finetune_api.spec import Spec
from finetune_worker.data.dataset import DataSummary
from finetune_worker.methods.base import Needs
from finetune_worker.models import experts
from finetune_worker.models.gathered_layers import gathered_layers
from finetune_worker.models.loaders import context_length
from finetune_worker.models.lora import is_plain_linear, is_projection
from finetune_worker.models.media.parts import parts_of
from finetune_worker.models.media_feed.encoder import weights_apart
from finetune_worker.models.model_spec import decoder_layers
from finetune_worker.models.packing_limits import splitting_obstacle
from finetune_worker.planner.activations import Activations, trace
from finetune_worker.planner.media import MediaSizes

NF4_BYTES = 0.5625
# This stands for the context of a model that has no limit. It is the largest data.maxLength.
UNLIMITED = 2**31 - 1


@dataclass(frozen=True)
class ParameterCounts:
    """Counts of parameters."""

    trainable: int
    frozen: int
    # Quantized parameters are frozen too, and held in four bits (QLoRA).
    quantized: int = 0


@dataclass(frozen=True)
class JobSizes:
    parameters: ParameterCounts
    largest_layer: ParameterCounts
    # The embeddings and the head, which sharded engines keep gathered throughout a micro-batch.
    outside_layers: ParameterCounts
    layers: int
    # The number of parameters in stacks of experts, and whether each micro-batch merges an adapter into a copy.
    experts: int
    merges_experts: bool
    hidden: int
    vocabulary: int
    # The number of activations that all layers together save for each token, as judged by their projections.
    activations_per_token: int
    can_checkpoint: bool

    batch_rows: int
    mean_row: float
    longest_sequence: int
    supervised_share: float
    needs: Needs = field(default_factory=Needs)
    # The number of values that a token takes in the KV cache of all layers during a rollout.
    kv_cache_per_token: int = 0
    # This traces what `activations_per_token` only judges. It takes a moment, so it is called only where it matters.
    activations: Callable[[], Activations | None] = field(default=lambda: None, compare=False)
    chunks_logits: bool = True
    # For evaluation.metrics: the number of answers to generate, and the most tokens of one with its prompt.
    answers: int = 0
    longest_answer: int = 0
    # True if rollout pods do all the generating.
    has_replicas: bool = False
    # True if each step swaps the reference model's weights into the engine. The host then has a copy of both.
    swaps_reference: bool = False
    max_staleness: int = 0
    # With an agent, this many episodes run at once, and nothing tells how near they come to `longest_sequence`.
    episodes_at_once: int = 0
    # False if the training state has to stay on a GPU during the sampler's turns.
    offloads_for_sampler: bool = True
    # This is None for a model that takes only text. An encoder that is kept apart is counted here, and nowhere above.
    media: MediaSizes | None = None
    # The parameters of `Spec.scoring_models`, which every rank holds whole.
    scoring_parameters: int = 0
    context: int = UNLIMITED
    # The part of `activations_per_token` that selective checkpointing keeps.
    products_per_token: int = 0
    attention_heads: int = 1
    # Why context parallelism cannot split the sequences, if it cannot.
    splitting_obstacle: str | None = None

    @property
    def longest_scored(self) -> int:
        """The most tokens in any sequence. One that is only scored keeps no activations, and is not planned for."""
        joined = min(2 * self.longest_sequence, self.context) if self.needs.joins_rows else 0
        return max(joined, self.longest_sequence)

    @property
    def samples_on_ranks(self) -> bool:
        return bool(self.needs.samples or self.answers) and not self.has_replicas

    def with_episodes_of(self, length: int) -> "JobSizes":
        """Returns the sizes of the same job if each of an agent's sequences had this length."""
        return replace(self, longest_sequence=length, mean_row=length, supervised_share=1.0)

    @classmethod
    def of(cls, model: Any, spec: Spec, data: DataSummary, needs: Needs, takes_media: bool = False) -> "JobSizes":
        """Measures a job. `model` must already have its adapter."""
        config, layers = model.config.get_text_config(), decoder_layers(model) or [model]
        linear = {name: layer.weight for name, layer in model.named_modules() if is_plain_linear(layer)}
        projections = {weight for name, weight in linear.items() if is_projection(name) and ".lora_" not in name}
        if takes_media:
            parts = parts_of(model)
            projections -= {weight for name, weight in linear.items() if parts.of(name) != "language"}
        quantized = {weight for weight in projections if spec.model.quantization == "nf4" and not weight.requires_grad}
        in_engine = set(model.parameters()) - set(weights_apart(model).values() if takes_media else ())
        units = [set(layer.parameters()) & in_engine for layer in gathered_layers(model, takes_media) or [model]]

        def count(weights: Iterable[Any]) -> ParameterCounts:
            counts = [0, 0, 0]
            for weight in weights:
                counts[0 if weight.requires_grad else 2 if weight in quantized else 1] += weight.numel()
            return ParameterCounts(*counts)

        inside = {weight for layer in layers for weight in layer.parameters()}
        stacks = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
        chosen = getattr(config, "num_experts_per_tok", None)
        # Each projection saves its input, and its output or something as large that is computed from it.
        kept = sum(sum(weight.shape) for weight in projections & inside)
        chosen = chosen if isinstance(chosen, int) else 1
        kept += sum(sum(stack.shape[1:]) for stack in stacks) * chosen
        # A layer's input and attention's output are kept in place of the two results that are as wide as they are.
        products = sum(len(weight) for weight in projections & inside)
        products += sum(stack.shape[1] for stack in stacks) * chosen
        head = model.get_output_embeddings()
        context = spec.data.max_length or context_length(config) or UNLIMITED
        longest = context if spec.agent else min(data.longest_sequence + needs.new_tokens, context)
        longest = max(longest, data.longest_sequence)
        generated = data.counts.rows * (longest - data.longest_sequence)
        heads = [getattr(config, name, 0) for name in ("num_key_value_heads", "num_attention_heads")]
        cached_share = heads[0] / heads[1] if all(isinstance(count, int) and count for count in heads) else 1
        training, steps_per_epoch = spec.training, math.ceil(max(1, data.counts.rows) / spec.training.batch_size)
        epochs = training.max_steps / steps_per_epoch if training.max_steps else training.epochs
        return cls(
            parameters=count(in_engine),
            largest_layer=count(max(units, key=lambda unit: sum(weight.numel() for weight in unit))),
            outside_layers=count(in_engine.difference(*units)),
            layers=len(layers),
            experts=sum(stack.numel() for stack in stacks),
            merges_experts=any(map(experts.is_merged_by_peft, model.modules())),
            hidden=head.weight.shape[1],
            vocabulary=head.weight.shape[0],
            activations_per_token=kept,
            can_checkpoint=model.supports_gradient_checkpointing,
            batch_rows=spec.training.batch_size * max(1, needs.samples),
            mean_row=(data.tokens + generated) / max(1, data.counts.rows),
            longest_sequence=longest,
            supervised_share=(generated or data.supervised_tokens or data.tokens) / max(1, data.tokens + generated),
            needs=needs,
            kv_cache_per_token=round(2 * len(layers) * head.weight.shape[1] * cached_share),
            activations=cache(lambda: trace(model, needs.has_dropout)),
            chunks_logits=not isinstance(head, LoraLayer),
            answers=(data.counts.eval_rows or 0) if spec.evaluation.metrics else 0,
            longest_answer=data.longest_sequence + spec.evaluation.max_new_tokens,
            has_replicas=spec.rollout_replicas > 0,
            swaps_reference=epochs > needs.swaps_reference_beyond_epochs,
            max_staleness=spec.max_staleness,
            episodes_at_once=spec.rollouts.concurrency if spec.agent else 0,
            media=MediaSizes.of(model, data, needs.together) if takes_media else None,
            context=context,
            products_per_token=products,
            attention_heads=heads[1] if isinstance(heads[1], int) else 1,
            splitting_obstacle=splitting_obstacle(model, takes_media, longest),
        )
