"""Finds the model that the policy's versions are laid over: the trainer's, or a guess before the trainer has said."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from finetune_api.spec import Spec
from finetune_worker.checkpoint.policy_versions import TrainerNote
from finetune_worker.common.launch import Launch
from finetune_worker.models import loaders
from finetune_worker.models.files import ModelFiles, locate
from finetune_worker.models.model_spec import ModelSpec
from finetune_worker.run import identity
from finetune_worker.storage.paths import Inputs
from finetune_worker.storage.store import Store


@dataclass(frozen=True)
class BaseModel:
    spec: Spec
    files: ModelFiles
    fingerprint: str
    precision: str
    # No request has more tokens than this, its completion included. It is None if the model knows no limit.
    context_length: int | None

    @property
    def essentials(self) -> tuple[Any, ...]:
        """A sampler that was started for one base model serves another that agrees in these."""
        spec = self.spec
        settings = spec.model.quantization, spec.model.trust_remote_code, spec.lora, spec.max_staleness
        return self.fingerprint, self.precision, self.context_length, *settings

    def model_spec(self) -> ModelSpec:
        return ModelSpec(self.spec, self.files, has_dropout=False)


def trainers_model(note: TrainerNote, launch: Launch) -> BaseModel:
    """Raises unless this pod finds the very files that the trainer has."""
    spec = Spec.model_validate(note.spec)
    files = locate(spec.model, Inputs.of(replace(launch, spec=spec)), note.pins)
    files.require_unchanged()
    return BaseModel(spec, files, note.pins.fingerprint or "", note.precision, _context_length(spec, files))


def likely_model(launch: Launch, store: Store) -> BaseModel:
    """Lets the pod load its model while the trainer loads its own. A wrong guess costs a second loading."""
    spec, inputs = launch.spec, Inputs.of(launch)
    recorded = identity.read(store)
    model = recorded.model_for(spec) if recorded else spec.model
    recorded = recorded or (identity.read(inputs.continued_folder()) if inputs.continued else None)
    files = locate(model, inputs, replace(recorded.pins_for(spec), fingerprint=None) if recorded else None)
    files = replace(files, pinned_fingerprint=(fingerprint := files.fingerprint()))
    precision = _likely_precision(launch, TrainerNote.newest(store), recorded.cpu_precision if recorded else None)
    return BaseModel(spec, files, fingerprint, precision, _context_length(spec, files))


def _likely_precision(launch: Launch, note: TrainerNote | None, cpu_precision: str | None) -> str:
    spec = launch.spec
    if spec.strategy.precision != "auto":
        return spec.strategy.precision
    if note:
        return note.precision
    has_gpus = torch.cuda.is_available() or (spec.rollouts.engine == "vllm" and not launch.node_config.single_host)
    return "bf16" if has_gpus else cpu_precision or "fp32"


def _context_length(spec: Spec, files: ModelFiles) -> int | None:
    own, given = loaders.context_length(loaders.load_config(files)), spec.data.max_length
    if not given:
        return own
    # An evaluation's answer may go on beyond data.maxLength, as far as the model has positions.
    longest = given + (spec.evaluation.max_new_tokens if spec.evaluation.metrics else 0)
    return max(given, min(longest, own or longest))
