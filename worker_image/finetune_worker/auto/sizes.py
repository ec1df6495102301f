"""What the estimate of memory needs to know of a job, taken from a model that has no storage."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from finetune_api.spec import Spec
from finetune_worker.data.dataset import DataSummary
from finetune_worker.model.blueprint import layers_of
from finetune_worker.model.lora import is_plain_linear, is_projection


@dataclass(frozen=True)
class Weights:
    """Counts of parameters."""

    trainable: int
    frozen: int
    # Frozen too, and held in four bits.
    quantized: int = 0


@dataclass(frozen=True)
class Sizes:
    whole: Weights
    largest_layer: Weights
    # The embeddings and the head, which sharded engines keep gathered through a pass.
    outside_layers: Weights
    layers: int
    # Of the parameters, those in stacks of experts, and whether an adapter is merged into them for each pass.
    experts: int
    adapts_experts: bool
    hidden: int
    vocabulary: int
    # The numbers that all layers together keep of each token, for the backward pass.
    kept_per_token: int
    can_checkpoint: bool

    batch_rows: int
    mean_row: float
    longest_sequence: int
    supervised_share: float

    @classmethod
    def of(cls, model: Any, spec: Spec, data: DataSummary) -> "Sizes":
        """`model` has its adapter."""
        config, layers = model.config.get_text_config(), layers_of(model) or [model]
        linear = {name: layer.weight for name, layer in model.named_modules() if is_plain_linear(layer)}
        projections = {weight for name, weight in linear.items() if is_projection(name) and ".lora_" not in name}
        quantized = {weight for weight in projections if spec.model.quantization == "nf4" and not weight.requires_grad}

        def count(weights: Iterable[Any]) -> Weights:
            counts = [0, 0, 0]
            for weight in weights:
                counts[0 if weight.requires_grad else 2 if weight in quantized else 1] += weight.numel()
            return Weights(*counts)

        inside = {weight for layer in layers for weight in layer.parameters()}
        stacks = [weight for name, weight in model.named_parameters() if weight.ndim == 3 and "experts" in name]
        chosen = getattr(config, "num_experts_per_tok", None)
        # Each projection has its input kept, and its output or something as large that is made of it.
        kept = sum(sum(weight.shape) for weight in projections & inside)
        kept += sum(sum(stack.shape[1:]) for stack in stacks) * (chosen if isinstance(chosen, int) else 1)
        head = model.get_output_embeddings()
        tokens = data.tokens or data.counts.rows * data.longest_sequence
        return cls(
            whole=count(model.parameters()),
            largest_layer=count(max(layers, key=lambda layer: sum(w.numel() for w in layer.parameters())).parameters()),
            outside_layers=count(set(model.parameters()) - inside),
            layers=len(layers),
            experts=sum(stack.numel() for stack in stacks),
            adapts_experts=any(".experts." in name and ".lora_" in name for name, _ in model.named_parameters()),
            hidden=head.weight.shape[1],
            vocabulary=head.weight.shape[0],
            kept_per_token=kept,
            can_checkpoint=model.supports_gradient_checkpointing,
            batch_rows=spec.training.batch_size,
            mean_row=tokens / max(1, data.counts.rows),
            longest_sequence=data.longest_sequence,
            supervised_share=(data.supervised_tokens or tokens) / max(1, tokens),
        )
