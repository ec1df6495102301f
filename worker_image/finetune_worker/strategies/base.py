"""Defines the interface between an engine and the code that drives it: the training loop and the methods.

Every rank builds the same `Strategy` from a `Setup`, and calls its abstract methods in the same order, so an engine
may run collectives in them. An optimizer step is `accumulate` and then `update`. A checkpoint is saved by reading
`state`, and loaded by writing into `state` and then calling `restored`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from finetune_api import how
from finetune_api.spec import Spec
from finetune_worker.checkpoint.live_state import LiveState
from finetune_worker.common.errors import InvalidStrategy, NotCompilable
from finetune_worker.data.context_shares import with_share
from finetune_worker.data.micro_batches import MicroBatch, micro_batches
from finetune_worker.data.rows import Row
from finetune_worker.distributed.group import Group
from finetune_worker.distributed.mesh import Mesh
from finetune_worker.distributed.precision import DTYPES
from finetune_worker.distributed.tensor_shards import TensorShard
from finetune_worker.models.kept_projections import keep_projections
from finetune_worker.models.log_prob_model import LogProbModel
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.models.packing_limits import unsplittable

if TYPE_CHECKING:
    from finetune_worker.models.compiled.region import Region
    from finetune_worker.models.media_feed.feed import MediaFeed

# A loss function takes the fp32 log-probability of each target token of a micro-batch, and that micro-batch. It
# returns the micro-batch's share of the step's loss, so the shares are summed and never averaged.
LossFunction = Callable[[Tensor, MicroBatch], Tensor]
# A measure takes each target token's fp32 log-probability, whether that token is the model's likeliest one, and the
# micro-batch. It returns a vector of sums over the micro-batch.
Measure = Callable[[Tensor, Tensor, MicroBatch], Tensor]


@dataclass(frozen=True)
class Setup:
    """Everything that an engine is built from."""

    # The planner has already replaced each `auto` in this spec by a value.
    spec: Spec
    group: Group
    # This field keeps the name that the first release gave it. Read it as `model_spec`.
    blueprint: ModelSpec
    # No sequence of the run has more tokens than this.
    longest_sequence: int
    # True if the method's loss gives every target token of a micro-batch the same weight. An output layer that trains
    # can then compute its gradient during the forward pass.
    weighs_targets_equally: bool = False
    # True if an engine that shards gradients has the memory to keep them unsharded during gradient accumulation, and so
    # to reduce them only once a step.
    keeps_whole_gradients: bool = False
    # An engine divides the logits by this before it takes log-probabilities.
    temperature: float = 1.0
    # False if the host lacks the memory to hold the training state while a sampler has its turn on the GPU.
    offloads_for_sampler: bool = True
    # This has the pictures and clips of the micro-batches. It is None for a model that takes only text.
    media: "MediaFeed | None" = None
    # True if an engine that shards weights has the memory to gather each layer once, and keep it through the step.
    keeps_whole_weights: bool = False

    @property
    def model_spec(self) -> ModelSpec:
        return self.blueprint

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the forward and backward passes.

        Trainable master weights, their accumulated gradients and their moments are always fp32.
        """
        return DTYPES[self.spec.strategy.precision]

    @property
    def checkpoints_activations(self) -> bool:
        """Whether layers are computed again in the backward pass, wholly or in part."""
        return self.spec.strategy.activation_checkpointing in ("selective", "full")

    @property
    def checkpoints_selectively(self) -> bool:
        return self.spec.strategy.activation_checkpointing == "selective"

    @cached_property
    def mesh(self) -> Mesh:
        return Mesh(self.group.size, self.group.nodes, self.spec.strategy.parallelism, self.group.rank)

    def meta_model(self) -> Any:
        """Returns the meta model that the engine trains. It lacks the weights of an encoder that `media` runs."""
        model = self.model_spec.meta_model(self.dtype, self.checkpoints_activations, self.checkpoints_selectively)
        if self.media and self.media.encoder:
            self.media.encoder.remove_from(model)
        return model

    def micro_batch_limits(self, packs: bool, pads_up_to: int) -> tuple[int, int]:
        """Returns `micro_batches`' `max_tokens` and `pads_up_to`, for a model that packs, pads or does neither."""
        tokens = self.spec.strategy.micro_batch_tokens or 0
        return (tokens, 0) if packs else (tokens if pads_up_to else 0, pads_up_to)

    def with_media(self, batches: Sequence[MicroBatch]) -> Iterable[MicroBatch]:
        """Gives the micro-batches one by one, each with the pictures and clips that its forward pass needs."""
        return self.media.each(batches) if self.media else batches


class Strategy(ABC):
    """The base class of an engine, which distributes the model and its optimizer over the ranks.

    A subclass's constructor builds the model with its initial weights, and an AdamW optimizer with zero moments. It
    also sets `packs`.
    """

    # These are this rank's data-parallel rank and the data-parallel world size. Ranks with the same `data_rank` get the
    # same micro-batches. Both come from `setup.mesh`, so only an engine that arranges its ranks otherwise sets them.
    data_rank: int
    data_size: int
    # True if the engine supports sequence packing, where a micro-batch holds several sequences end to end.
    packs: bool
    # Without packing, sequences of up to this many tokens may share a padded micro-batch. A longer one runs alone.
    pads_up_to: int = 0
    # True if the forward pass reads the trainable weights in fp32 under autocast, and not as copies in its own dtype.
    autocasts_weights: bool = False
    # True if the forward pass computes only a micro-batch's `share`, as context parallelism needs.
    splits_sequences: bool = False
    # Before each `update`, the training loop sets this to the sum of all ranks' `gradient_squares`.
    summed_squares: float | None = None
    _adopted: LogProbModel | None = None
    _context_group: ProcessGroup | None = None

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        if (degree := setup.mesh.degrees.context) > 1 and not self.splits_sequences:
            raise unsplittable(degree, f"strategy.type {setup.spec.strategy.type} has no context parallelism")
        self.data_rank, self.data_size = setup.mesh.data_rank, setup.mesh.data_size
        self._context_group = setup.mesh.context_group

    def adopt(self, log_prob_model: LogProbModel) -> None:
        """For an engine that trains a transformers model: takes over what the probe has found, and sets `packs`."""
        self._adopted = log_prob_model
        self.packs, self.pads_up_to = log_prob_model.packs, log_prob_model.pads_up_to
        if self._context_group is not None and log_prob_model.packing_obstacle:
            # The planner could not know this, so it may have chosen the degree itself.
            refusal = unsplittable(self._context_group.size(), log_prob_model.packing_obstacle)
            raise InvalidStrategy(f"{refusal} If strategy.type is auto, set it to fsdp, which keeps the degree at 1.")
        if self.setup.checkpoints_selectively:
            keep_projections(log_prob_model.model)

    @property
    def max_tokens(self) -> int:
        """The most tokens that are packed into one micro-batch, or 0 if the engine does not pack."""
        return (self.setup.spec.strategy.micro_batch_tokens or 0) if self.packs else 0

    def micro_batches(self, rows: Sequence[Row], whole_rows: bool = False) -> list[MicroBatch]:
        """Returns this rank's share of the rows, as micro-batches on the host.

        With `whole_rows`, all the sequences of a row go into the same micro-batch. Their media start to be decoded.
        """
        max_tokens, pads_up_to = self.setup.micro_batch_limits(self.packs, self.pads_up_to)
        batches = micro_batches(rows, self.data_rank, self.data_size, max_tokens, whole_rows, pads_up_to)
        if self.setup.media:
            self.setup.media.expect(batches)
        return list(map(self.with_context_share, batches))

    def with_context_share(self, batch: MicroBatch) -> MicroBatch:
        """Under context parallelism, gives a micro-batch on the host this rank's `share`, unless it has that."""
        return batch if self._context_group is None or batch.share else with_share(batch, self._context_group)

    def tallies(self) -> Tensor:
        """Returns sums about the last call of `accumulate`, which the loop adds up over the ranks for `figures`."""
        return self.setup.media.tallies() if self.setup.media else torch.zeros(0)

    def gradient_squares(self) -> Tensor:
        """Returns this rank's share of the squared norm of the gradient that `accumulate` has left, as a scalar.

        The loop adds the shares up with the loss, so an engine that overrides this need not wait for a GPU in `update`.
        """
        return torch.zeros(())

    def figures(self, totals: Sequence[float]) -> dict[str, Any]:
        """Returns the engine's own metrics of a step."""
        return self.setup.media.figures(totals) if self.setup.media else {}

    @staticmethod
    def shards_weights(settings: how.Strategy) -> bool:
        """Says whether, with these settings, a rank keeps only a shard of the weights between micro-batches."""
        return False

    def whole_weights(self) -> dict[str, Tensor]:
        """Returns the weights that this rank always holds unsharded, by their names in the model spec.

        They are the engine's own tensors, so a caller such as the rollout sampler needs no copy of them.
        """
        media = self.setup.media
        return media.encoder.weights if media and media.encoder else {}

    @cached_property
    def live_state(self) -> LiveState:
        """Where another thread finds the values of `state`, which leave the engine at times between steps."""
        return LiveState(self.state)

    def gradient_buffers(self) -> list[Tensor]:
        """Returns the gradient memory that the engine keeps between steps.

        A sampler's turn may free these tensors' whole storages. They come back filled with zeros.
        """
        return []

    def weights_changed(self) -> None:
        """Makes the model use the weights that were written into `state()`, and leaves the optimizer as it is.

        It may run collectives. Only a reference model on ranks that hold no copy of the policy needs it.
        """
        raise InvalidStrategy(
            f"strategy.type {self.setup.spec.strategy.type} cannot swap the reference model's weights in, which "
            "grpo.beta needs with rollouts.replicas above 0, and kto in a run of many epochs. Choose another engine."
        )

    def regions_to_compile(self) -> "list[Region]":
        """Returns the modules that `strategy.compile` compiles, or raises NotCompilable. It runs no collective."""
        settings = self.setup.spec.strategy
        if not self._adopted:
            raise NotCompilable(f"strategy.type {settings.type} has nothing to compile")
        from finetune_worker.models.compiled.layers import compiled_layers

        return compiled_layers(self._adopted, self.setup.longest_sequence, settings.activation_checkpointing)

    @abstractmethod
    def accumulate(self, batches: Sequence[MicroBatch], loss_of: LossFunction) -> Tensor:
        """Runs the forward and backward passes of one optimizer step, and accumulates the gradient.

        The gradient that `update` then finds is that of the loss summed over all micro-batches of all data-parallel
        ranks. Every rank gets the same number of micro-batches. Each returns a detached scalar, and the scalars of all
        ranks add up to the step's loss.
        """

    @abstractmethod
    def measure(self, batches: Sequence[MicroBatch], measure: Measure) -> Tensor:
        """Runs forward passes between steps, without dropout or gradients. It must not affect any later step.

        Every rank gets the same number of micro-batches. The vectors that all ranks return add up to the sum of the
        `measure` function over all micro-batches of all data-parallel ranks. A rank that never calls the function,
        such as an early pipeline stage, may return a scalar zero.
        """

    @abstractmethod
    def update(self, learning_rate: float, loss_scale: float) -> float:
        """Divides the gradient by `loss_scale`, clips it, applies AdamW and clears it.

        Returns the gradient's global norm before clipping, which is the same on every rank. If the norm is not finite,
        the weights and the optimizer's state stay as they were.
        """

    @abstractmethod
    def state(self) -> list[TensorShard]:
        """Returns views of this rank's fp32 master weights and AdamW moments. Writing to a view changes the engine.

        A shard's name is `state_name(kind, name)`, with the tensor's name in the model spec. The shards of all ranks
        together cover every trainable tensor. Any two shards of a tensor are either the same region or disjoint.
        """

    @abstractmethod
    def restored(self, updates: int) -> None:
        """Makes the model use the values that were written into `state()`, and sets AdamW's count of updates."""
