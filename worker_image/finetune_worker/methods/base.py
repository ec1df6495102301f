"""The interface of a training method, which turns per-token log-probabilities into a loss."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.data.batch_sampler import BatchSampler
from finetune_worker.data.dataset import Dataset
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Step
from finetune_worker.data.rows import Row
from finetune_worker.models.loaders import context_length, declared_stop_ids, load_tokenizer
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.rollout.generation import Generation, GenerationSetup
from finetune_worker.rollout.placement import generation_for
from finetune_worker.rollout.policy_copy import PolicyCopy
from finetune_worker.rollout.user_code import UserCode
from finetune_worker.run.attempt import Attempt
from finetune_worker.serving.chat_format import ChatFormat
from finetune_worker.storage.fence import Fence
from finetune_worker.storage.store import Store
from finetune_worker.strategies.base import LossFunction, Measure, Strategy

# Metrics by their names in snake case. Each becomes a field of a step's line in metrics.jsonl.
Figures = dict[str, Any]
# A method calls this between long pieces of work. It never returns if an emergency checkpoint abandons the step.
Pause = Callable[[], None]


@dataclass(frozen=True)
class Needs:
    """What a method asks of the model and of memory."""

    # Whether a micro-batch's loss is always a multiple of the sum of its log-probabilities.
    weighs_targets_equally: bool = False
    # False takes dropout out of the model, for objectives that compare two forward passes over the same tokens.
    has_dropout: bool = True
    # How many of a row's sequences have to share a micro-batch, such as the two answers of a preference pair.
    together: int = 1
    # For a method that generates: how many rollouts it samples for each row, and the most tokens in one.
    samples: int = 0
    new_tokens: int = 0
    # Whether each rank keeps the model of step 0 in memory, as a reference model.
    keeps_initial_model: bool = False
    # In a run of more epochs than this, the method swaps the reference model's weights into the engine in each step.
    swaps_reference_beyond_epochs: float = math.inf
    # False if no setting makes the method use the engine's initial weights. A continued run then need not keep them.
    may_use_reference: bool = True
    # The logits are divided by this before the log-probabilities are taken, in training and in `measure` alike.
    temperature: float = 1.0
    # Whether the method scores, without a gradient, sequences that it joins from the parts of two rows.
    joins_rows: bool = False


@dataclass(frozen=True)
class DataReview:
    """What a method has to say of a job's rows. `finetune check` shows both lists, and a run logs the warnings."""

    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Run:
    """The engine, the data and the run folder that a method works with."""

    strategy: Strategy
    train: Dataset
    held_out: Dataset | None
    # Says which rows make up each step.
    order: BatchSampler
    # Names the tokenised data. It changes when the rows or the reference model do.
    data_key: str
    # The ids of the tokens that end an assistant's turn in the data.
    turn_end_ids: list[int]
    store: Store
    fence: Fence
    # Where the user's functions run.
    user_code: UserCode = field(default_factory=UserCode)
    # Only a method that generates needs this.
    attempt: Attempt | None = None
    # The models of `Spec.scoring_models`, whose tokens have the policy's ids.
    scoring_models: Mapping[str, ModelSpec] = field(default_factory=dict)


@dataclass(frozen=True)
class Objective:
    """The micro-batches and the loss function of one optimizer step."""

    # The step's rows over all ranks, whose tokens the metrics count.
    rows: Sequence[Row]
    # This rank's micro-batches, on the host.
    batches: Sequence[MicroBatch]
    # The values of this function add up to the step's loss, over the micro-batches of all ranks.
    loss_of: LossFunction
    # Sums that `loss_of` adds to, for metrics. Several ranks may run one micro-batch, so only their ratios count.
    tallies: Tensor = field(default_factory=lambda: torch.zeros(0))
    # Makes the step's metrics from the tallies, summed over the ranks.
    figures: Callable[[list[float]], Figures] = field(default=lambda _: {})


class Method(ABC):
    """A training method. It is made while the engine has the reference model's weights.

    Those are the initial weights, unless the run continues another. Every rank makes the same calls.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.strategy = run, run.strategy
        self.setup = self.strategy.setup
        self.spec, self.group = self.setup.spec, self.setup.group
        # Evaluation takes this many rows at a time: as many as a step has, which is known to fit.
        self.part_size = max(self.spec.training.batch_size, self.strategy.data_size)

    @cached_property
    def policy_copy(self) -> PolicyCopy:
        """A whole copy of the model on this rank. First use it before training."""
        return PolicyCopy(self.strategy)

    @cached_property
    def chat_format(self) -> ChatFormat:
        """How the model that is being trained reads a chat and ends its turn."""
        model_spec = self.setup.model_spec
        tokenizer = load_tokenizer(model_spec.files)
        return ChatFormat(
            tokenizer,
            stop_ids={*declared_stop_ids(model_spec.files, tokenizer), *self.run.turn_end_ids},
            context_length=self.spec.data.max_length or context_length(model_spec.config) or 2**31,
            template_arguments=self.spec.model.chat_template_args,
        )

    @cached_property
    def generation(self) -> Generation:
        """What samples from the policy, for the method and the evaluation alike. First use it before training."""
        run = self.run
        assert run.attempt
        setup = GenerationSetup(self.strategy, run.attempt.launch, run.store, run.fence, run.attempt.report_waiting)
        return generation_for(setup, self.chat_format, lambda: self.policy_copy)

    @staticmethod
    @abstractmethod
    def needs(spec: Spec) -> Needs:
        """Says what the method needs, and raises for settings that cannot work. `finetune check` calls it too."""

    @staticmethod
    def review(spec: Spec, train: Dataset) -> DataReview:
        """Looks at the tokenised rows before a model is loaded."""
        return DataReview()

    def deal(self, rows: Sequence[Row]) -> list[MicroBatch]:
        """Makes this rank's micro-batches of a step's rows. The prefetcher calls it ahead of the step, in a thread."""
        return self.strategy.micro_batches(rows, whole_rows=self.needs(self.spec).together > 1)

    @abstractmethod
    def objective(self, step: Step, pause: Pause) -> Objective:
        """Gives the micro-batches and the loss function for this step."""

    @abstractmethod
    def evaluate(self, parts: Iterable[Step], pause: Pause) -> Figures:
        """Gives the metrics of all held-out rows, the same on every rank, or none if there is nothing to measure.

        A lower `eval_loss` must mean better. Each part has the number of the step that is evaluated.
        """

    def finish(self) -> None:
        """Rank 0 alone calls this, after the last step has been saved and evaluated."""
        if "generation" in vars(self):
            self.generation.finish()

    def total(self, batches: Sequence[MicroBatch], measure: Measure, size: int, pause: Pause) -> Tensor:
        """Sums `measure`'s vectors of this size over the real micro-batches of all ranks. The sum is on the host."""

        def weighted(log_probs: Tensor, is_likeliest: Tensor, batch: MicroBatch) -> Tensor:
            pause()
            return measure(log_probs, is_likeliest, batch) * batch.weight

        sums = torch.zeros(size, dtype=torch.float64, device=self.group.device)
        sums += self.strategy.measure([batch.to(self.group.device) for batch in batches], weighted)
        return torch.tensor(self.group.totals(sums), dtype=torch.float64)
