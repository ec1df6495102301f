"""The training loop. It is the same for every engine and every method."""

import math
import threading
import time
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from finetune_api.spec import Spec
from finetune_worker.checkpoint.catalog import SavedTrainState
from finetune_worker.checkpoint.checkpointer import Checkpointer
from finetune_worker.checkpoint.reader import CheckpointReader
from finetune_worker.common import heartbeat, seeds
from finetune_worker.common.errors import Diverged, StepRefused
from finetune_worker.data.micro_batches import MicroBatch
from finetune_worker.data.prefetcher import Prefetcher
from finetune_worker.distributed.group import Group
from finetune_worker.methods.base import Method
from finetune_worker.optim.loss_scale import LossScale
from finetune_worker.optim.schedule import learning_rate
from finetune_worker.run.manifest import AUTOCAST, BEST_METRIC, PRECISION
from finetune_worker.strategies.base import Strategy
from finetune_worker.trainer.compilation import Compilation
from finetune_worker.trainer.evaluator import Evaluator
from finetune_worker.trainer.recorder import Recorder
from finetune_worker.trainer.update_barrier import UpdateBarrier


@dataclass
class TrainState:
    """How far training has come. An fp16 overflow skips an update, so `updates` may be less than `step`."""

    loss_scale: LossScale
    step: int = 0
    updates: int = 0

    @classmethod
    def of(cls, checkpoint: CheckpointReader | None, dtype: torch.dtype) -> "TrainState":
        scales = dtype == torch.float16
        if not checkpoint:
            return cls(LossScale(scales))
        manifest = checkpoint.manifest
        return cls(LossScale.from_extra(scales, manifest.extra), manifest.step, manifest.updates)


@dataclass
class Loop:
    # The job's spec, with `auto` resolved.
    spec: Spec
    group: Group
    strategy: Strategy
    method: Method
    prefetcher: Prefetcher
    evaluator: Evaluator | None
    checkpointer: Checkpointer
    recorder: Recorder
    train_state: TrainState
    barrier: UpdateBarrier
    # The job's own steps, which its schedule spans, come after this one.
    start_step: int = 0
    stop_requested: threading.Event = field(default_factory=threading.Event)
    save_requested: threading.Event = field(default_factory=threading.Event)
    compilation: Compilation = field(default_factory=Compilation)

    def run(self) -> bool:
        """Trains until the end or a request to stop, and saves the last step. Returns whether it reached the end."""
        stopping = save_is_due = False
        try:
            while self.train_state.step < self.prefetcher.total_steps and not stopping:
                if save_is_due:
                    self.checkpointer.save_in_background(self.saved_state())
                self._evaluate()
                stopping, save_is_due = self._step(self.train_state.step + 1)
            self.checkpointer.save(self.saved_state())
            if finished := self.train_state.step >= self.prefetcher.total_steps:
                self._evaluate()
        except Diverged:
            self.checkpointer.wait()
            self.recorder.close()
            raise
        except StepRefused:
            self.save_last_step()
            raise
        self.recorder.close()
        return finished

    def save_last_step(self) -> None:
        self.checkpointer.save(self.saved_state())
        self.recorder.close()

    def saved_state(self) -> SavedTrainState:
        computed_as = {PRECISION: self.spec.strategy.precision, AUTOCAST: self.strategy.autocasts_weights}
        best = {BEST_METRIC: self.spec.evaluation.best} if self.spec.evaluation.best else {}
        return SavedTrainState(
            self.train_state.step,
            self.train_state.updates,
            self.train_state.loss_scale.to_extra() | computed_as | best,
            self.recorder.history(),
        )

    def _evaluates(self, step: int) -> bool:
        return bool(self.evaluator and step > self.start_step and self.evaluator.is_due(step))

    def _evaluate(self) -> None:
        """Runs after the step's save has begun. If it is cut short, the attempt that resumes there evaluates again."""
        step = self.train_state.step
        if not self.evaluator or not self._evaluates(step) or self.recorder.has_evaluated:
            return
        # Evaluation counts as part of the next step, so an emergency checkpoint may interrupt it.
        self.barrier.begin(step + 1)
        heartbeat.begin(f"evaluating step {step}")
        if figures := self.evaluator.run(step, lambda: self.barrier.pause_if_closed_to(step + 1)):
            # This step may be the best so far, and the status can name it only once it has been saved.
            self.checkpointer.wait()
            self.barrier.pause_if_closed_to(step + 1)
            self.recorder.evaluated(figures)

    def _step(self, step: int) -> list[bool]:
        """Runs one optimizer step. Returns whether any rank was asked to stop, and whether a save is due."""
        strategy, spec, group, train_state = self.strategy, self.spec, self.group, self.train_state
        began, scale = time.monotonic(), train_state.loss_scale.factor
        self.barrier.begin(step)
        heartbeat.begin(f"training step {step}")
        mesh = strategy.setup.mesh
        # Ranks that compute the same tokens draw the same numbers.
        share = strategy.data_rank * mesh.degrees.context + mesh.context_rank
        torch.manual_seed(seeds.derive("step", spec.training.seed, step, share))
        # A step that has been abandoned would only slow the emergency checkpoint down.
        pause = partial(self.barrier.pause_if_closed_to, step)
        objective = self.method.objective(self.prefetcher.take(step), pause)

        def scaled_loss(log_probs: Tensor, batch: MicroBatch) -> Tensor:
            pause()
            return objective.loss_of(log_probs, batch) * scale

        # A method may make micro-batches of its own. Each context-parallel rank would add the whole gradient of those.
        on_device = [strategy.with_context_share(batch).to(group.device) for batch in objective.batches]
        local_loss = strategy.accumulate(on_device, scaled_loss)
        # Ranks that divide one model between them run the same micro-batches.
        local_micro_batches = torch.tensor(
            sum(batch.weight for batch in objective.batches) * strategy.data_size / group.size
        )
        # The flags travel in the loss's all-reduce, so that all ranks act on them after the same step.
        save_is_due = self.checkpointer.is_due(step) and group.leads
        if self.save_requested.is_set():
            self.save_requested.clear()
            save_is_due = True
        (loss, batches, strategy.summed_squares, *tallies), (*flags, has_missed) = group.sum(
            [
                local_loss / scale,
                local_micro_batches,
                strategy.gradient_squares(),
                objective.tallies,
                strategy.tallies(),
            ],
            [self.stop_requested.is_set(), save_is_due, self.compilation.take_miss()],
        )
        if has_missed:
            self.compilation.note_miss()
        of_method, of_engine = tallies[: objective.tallies.numel()], tallies[objective.tallies.numel() :]
        with self.barrier.updating(step):
            if not math.isfinite(loss):
                raise _diverged("loss", loss, step)
            rate = learning_rate(spec, step - self.start_step, self.prefetcher.total_steps - self.start_step)
            norm = strategy.update(rate, scale)
            self.checkpointer.note_update()
            if updated := math.isfinite(norm):
                train_state.updates += 1
                train_state.loss_scale.count_clean_step()
            elif not train_state.loss_scale.back_off():
                raise _diverged("gradient's norm", norm, step)
            train_state.step = step
            figures = {"loss": loss, "grad_norm": norm if updated else None, "learning_rate": rate}
            figures |= {"micro_batches": round(batches), "compiled": not has_missed}
            figures |= {**objective.figures(of_method), **strategy.figures(of_engine)}
            self.recorder.finished(step, objective.rows, figures, time.monotonic() - began, self._evaluates(step))
        return flags


def _diverged(what: str, value: float, step: int) -> Diverged:
    return Diverged(
        f"The {what} of step {step} is {value}, so that step was not applied or saved. "
        "Try another strategy.precision, or a lower training.learningRate under a new job name."
    )
